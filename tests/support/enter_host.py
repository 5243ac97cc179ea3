"""Runs a command on a host of `hosts.py`, and ends as the command does.

nsenter would not tell the command's pid, and stops itself for good when a test stops the command.
"""

import ctypes
import os
import signal
import sys

CLONE_NEWNS = 0x20000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000

libc = ctypes.CDLL(None, use_errno=True)


def check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source, target, kind, flags):
    check(libc.mount(source, target, kind, ctypes.c_ulong(flags), None))


def become(command, boot_id):
    # A mount namespace for each job, not each host, so that it has the mounts made since the host started.
    check(libc.unshare(CLONE_NEWNS))
    mount(None, b"/", None, MS_REC | MS_SLAVE)
    mount(b"proc", b"/proc", b"proc", 0)
    mount(os.fsencode(boot_id), b"/proc/sys/kernel/random/boot_id", None, MS_BIND)
    os.execvp(command[0], command)


def main(host_pid, boot_id, pid_fd, *command):
    pid_fd = int(pid_fd)
    os.set_inheritable(pid_fd, False)
    for kind in ["uts", "pid_for_children"] if os.geteuid() == 0 else ["user", "uts", "pid_for_children"]:
        with open(f"/proc/{host_pid}/ns/{kind}") as namespace:
            check(libc.setns(namespace.fileno(), 0))

    pid = os.fork()
    if pid == 0:
        become(command, boot_id)
    os.write(pid_fd, b"%d\n" % pid)
    os.close(pid_fd)

    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])

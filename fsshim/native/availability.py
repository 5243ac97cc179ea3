"""Whether this kernel and container allow the supervisor."""

from __future__ import annotations

import errno
import os
import re
import sys

from ..base import system
from ..base.errors import attempt

_OLDEST_KERNEL = (5, 9)
_TRACING = "in Docker add --cap-add SYS_PTRACE; elsewhere see kernel.yama.ptrace_scope, which must be 0 or 1"


def obstacle() -> str | None:
    """Why `fsshim run --native` cannot work here, or None if it can. It finds out by trying, in a child."""
    if sys.platform != "linux":
        return "it needs Linux"
    from . import seccomp

    uname = os.uname()
    if uname.machine not in seccomp.MACHINES or sys.maxsize < 2**32:
        return f"it needs a 64-bit Python on x86-64 or aarch64, and this is {uname.machine}"
    if tuple(map(int, re.findall(r"\d+", uname.release)[:2])) < _OLDEST_KERNEL:
        return f"it needs Linux 5.9 or later, and this is {uname.release} (gVisor calls itself 4.4)"
    if attempt(os.readlink, "/proc/self") != str(os.getpid()):
        return "it needs /proc to be mounted, and to show this container's processes"
    try:
        _try_in_a_child()
    except OSError as error:
        if error.errno == errno.EBUSY:
            return "another supervisor already listens to this process's system calls, and there can be only one"
        if error.errno in (errno.EPERM, errno.EACCES):
            return f"this process may not filter and inspect its own children ({_TRACING})"
        return f"this kernel or sandbox lacks seccomp listeners, pidfd_getfd or kcmp ({error.strerror})"
    return None


def _try_in_a_child() -> None:

    from . import seccomp

    # The trapped call waits for an answer until the child is killed.
    child, listener = seccomp.start_child(lambda: system.execv("/", ["/"]))
    try:
        seccomp.syscall("kcmp", os.getpid(), child, 0, listener, listener)
    finally:
        system.kill(child, 9)
        attempt(system.waitpid, child, 0)
        system.close(listener)

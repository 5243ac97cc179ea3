"""The kernel's own NFS and SMB clients, with their servers, in a user-mode Linux guest.

The guest is an ordinary process with no network but its own loopback. It sees this machine's files, read-only.
"""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from support import Unavailable
from support.jobs import Jobs
from support.waiting import eventually

PROGRAMS = ["linux.uml", "cc", "mkfs.ext4", "modprobe", "ip", "rpc.nfsd", "smbd", "mount.cifs"]
SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
# Each system call in the guest waits for this machine's scheduler, so a busy machine slows it tenfold or more.
PATIENCE = 800

# nosharecache and nosharesock give each mount caches of its own, as if it were on another host.
MOUNTS = {
    "nfs4": "mount -t nfs4 -o nosharecache 127.0.0.1:/{name} {point}",
    "nfs3": "mount -t nfs -o vers=3,nolock,nosharecache 127.0.0.1:{export}/{name} {point}",
    "smb": "mount -t cifs -o guest,nosharesock //127.0.0.1/export/{name} {point}",
}


class Guest:
    """Only `disk`, which is the guest's own, and `shared`, which is this machine's, can be written in it."""

    def __init__(self, folder, process):
        self.disk, self.shared = folder / "disk", folder / "shared"
        self._console = folder / "console"
        self._process = process
        self._numbers = itertools.count(1)

    def new_name(self):
        return f"n{next(self._numbers)}"

    def request(self, *message):
        path = self.shared / self.new_name()
        path.write_text(json.dumps(message, default=str))
        self._process.stdin.write(f"{path.name}\n".encode())
        return Request(self, message, path.with_suffix(".answer"))

    def shell(self, command, **options):
        __tracebackhide__ = True
        return self.request("shell", command).finish(**options)

    def wait_for(self, path, seconds):
        eventually(lambda: path.exists() or self._process.poll() is not None, seconds)
        assert path.exists(), f"the guest did not answer:\n{self._console.read_text(errors='replace')[-3000:]}"


class Request:
    """Stands for a Job in the guest. It has no input, and its output comes at its end."""

    def __init__(self, guest, args, answer):
        self._guest, self._args, self._answer = guest, args, answer

    def finish(self, timeout=PATIENCE, check=True):
        __tracebackhide__ = True
        self._guest.wait_for(self._answer, timeout + 30)
        done = subprocess.CompletedProcess(self._args, *json.loads(self._answer.read_text()))
        report = (
            f"{self._args} ended with status {done.returncode}\n--- stdout\n{done.stdout}\n--- stderr\n{done.stderr}"
        )
        assert done.returncode == 0 if check else done.returncode is not None, report
        return done


class GuestJobs(Jobs):
    """Jobs whose interpreters, scratch folders and working folder are in the guest."""

    def __init__(self, guest):
        super().__init__()
        self._guest, self._group = guest, guest.new_name()

    def python(self, *args, timeout=PATIENCE, check=True, **options):
        __tracebackhide__ = True
        return self.start_python(*args, timeout=timeout, **options).finish(timeout, check)

    def start_python(self, *args, timeout=PATIENCE, **options):
        return self._guest.request("python", self._group, args, options, timeout)

    def __exit__(self, *_):
        self._guest.request("close", self._group).finish()
        super().__exit__()


class NetworkShare:
    """An empty share, mounted at `path` and, as another host would, at `other`. Both exist only in the guest."""

    def __init__(self, guest, kind):
        self.kind, self.guest = kind, guest
        self._name = guest.new_name()
        self._export = guest.disk / "export"
        with ExitStack() as stack:
            guest.shell(f"mkdir -m 777 {self._export / self._name}")
            self.path, self.other = (stack.enter_context(self.mounted()) for _ in range(2))
            self.jobs = stack.enter_context(GuestJobs(guest))
            self.close = stack.pop_all().close

    @contextmanager
    def mounted(self):
        point = self.guest.disk / self.guest.new_name()
        command = MOUNTS[self.kind].format(export=self._export, name=self._name, point=point)
        # On a busy machine, the SMB client can give up before the server has answered.
        self.guest.shell(f"mkdir {point} && ({command} || {command} || {command})")
        try:
            yield point
        finally:
            self.guest.shell(f"umount {point} || umount --lazy {point}")

    def stored(self):
        """A local copy of all that a fresh mount shows."""
        copy = self.guest.shared / self.guest.new_name()
        with self.mounted() as point:
            self.guest.shell(f"cp -R {point} {copy}")
        return copy


@contextmanager
def booted():
    programs = {name: shutil.which(name, path=SEARCH_PATH) for name in PROGRAMS}
    for name, found in programs.items():
        if not found:
            raise Unavailable(f"{name} is not installed; see tests/requirements/guest.apt")
    if os.geteuid():
        raise Unavailable("the guest's servers need this machine's files as root sees them")
    with ExitStack() as stack:
        # Short and without spaces, since it goes on the kernel's command line.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guest-", dir="/tmp")))
        for name in ("disk", "shared"):
            (folder / name).mkdir()
        folder.chmod(0o755)
        subprocess.run([programs["mkfs.ext4"], "-q", folder / "image", "2G"], check=True, capture_output=True)
        support = Path(__file__).resolve().parent
        write_bytecode(support.parents[1])
        preloaded = folder / "registers.so"
        subprocess.run([programs["cc"], "-shared", "-fPIC", "-o", preloaded, support / "guest_registers.c"], check=True)
        command = ["env", f"LD_PRELOAD={preloaded}", programs["linux.uml"]]
        command += ["mem=1G", "root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro", "quiet"]
        command += [f"ubd0={folder}/image", f"uml_dir={folder}", "con=null", "con0=fd:0,fd:1"]
        command += [f"init={support}/guest_init.sh", f"folder={folder}", f"python={sys.executable}"]
        command += [f"tests={support.parent}"]
        console = stack.enter_context(open(folder / "console", "wb"))
        # In a session of its own, because the guest signals its whole process group when it ends.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=console, stderr=console, bufsize=0, start_new_session=True
        )
        stack.callback(halt, process)
        guest = Guest(folder, process)
        guest.wait_for(guest.shared / "up", PATIENCE)
        yield guest


def write_bytecode(checkout):
    """The guest cannot write any, and would compile each module for each job."""
    code = "import compileall, filelock, h5py, portalocker; compileall.compile_dir('fsshim', quiet=2)"
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, "-c", code], cwd=checkout, env=env, check=True)


def halt(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.stdin.close()
    process.wait()

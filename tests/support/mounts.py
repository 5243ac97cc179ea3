"""Mounts a backing folder through a modelled profile, or through a real program."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from errno import EPERM
from multiprocessing import Pipe
from pathlib import Path

from support import Unavailable, profiles
from support.monitor import KINDS

PROGRAMS = {
    "rclone": ["rclone", "mount", "--vfs-cache-mode", "off", "--config", os.devnull],
    "bindfs": ["bindfs", "-f", "--no-allow-other", "--rename-deny", "--chmod-deny"],
}


class Fault:
    """An armed fault. As a context manager, it is disarmed on the way out."""

    def __init__(self, ask, index):
        self._ask = ask
        self._index = index

    @property
    def fired(self):
        """The Change that it first struck, or None."""
        return self._ask("fired", self._index)

    def wait(self, timeout=30):
        deadline = time.monotonic() + timeout
        while not self.fired:
            assert time.monotonic() < deadline, f"the fault did not fire within {timeout} s"
            time.sleep(0.005)
        return self.fired

    def disarm(self):
        """Stop failing, or let the paused operation go on."""
        self._ask("disarm", self._index)

    resume = disarm

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disarm()


class Mount:
    """Only modelled profiles have counters and faults.

    A fault strikes mutating operation number `at` from now, counting from 1. `kinds` (see monitor.KINDS),
    `path` (a glob, relative to the mount) and `job` narrow what is counted. What the profile refuses
    by itself, a refused open aside, is neither counted nor logged.
    """

    def __init__(self, path, backing, channel=None):
        self.path = path
        self._backing = backing
        self._channel = channel
        self._lock = threading.Lock()

    @property
    def backing(self):
        """The folder behind the mount, once the uploads that end after their close have ended."""
        if self._channel and not self._channel.closed:
            with suppress(EOFError, OSError):  # a test has ended the server
                self._ask("await_releases")
        return self._backing

    @property
    def counts(self):
        """A Counter of requests by FUSE name, with bytes_written and bytes_read."""
        return self._ask("counts")

    @property
    def bytes_written(self):
        return self.counts["bytes_written"]

    @property
    def bytes_read(self):
        return self.counts["bytes_read"]

    @property
    def log(self):
        """Every Change attempted, in order."""
        return self._ask("log")

    def reset(self):
        """Clear the counters and the log."""
        self._ask("reset")

    def fail(self, errno, at=1, *, repeat=False, **which):
        """Fail the operation without performing it; with `repeat`, all later ones too."""
        return self._arm("fail", at, errno=errno, repeat=repeat, **which)

    def pause(self, at=1, **which):
        """Hold the operation until resume(). Its caller cannot die before that, or the unmount."""
        return self._arm("pause", at, **which)

    def kill(self, job, at=1, *, after=False, **which):
        """SIGKILL a job, or the pid of a child of one, before or after its own operation is performed."""
        assert job, "kill needs a job that this test started"
        return self._arm("kill-after" if after else "kill-before", at, job=job, **which)

    def _arm(self, action, at, kinds=KINDS, path="*", job=None, **settings):
        kinds = frozenset([kinds] if isinstance(kinds, str) else kinds)
        assert kinds <= KINDS, f"unknown kinds: {sorted(kinds - KINDS)}"
        settings.update(action=action, remaining=at, kinds=kinds, pattern=path, pid=getattr(job, "pid", job))
        return Fault(self._ask, self._ask("arm", settings))

    def _ask(self, *message):
        assert self._channel, "a real program's mount has no counters or faults"
        with self._lock:
            self._channel.send(message)
            return self._channel.recv()


def require_fuse(*programs):
    for program in ("fusermount3", *programs):
        if not shutil.which(program):
            raise Unavailable(f"{program} is not installed")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise Unavailable("/dev/fuse is missing, or closed to this user")


@contextmanager
def serving(command, point, **popen):
    """Run a filesystem's process for the length of the block."""
    device = point.stat().st_dev
    with tempfile.TemporaryFile("w+") as errors:
        # In a session of its own, so that Ctrl-C leaves the unmounting to us.
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=errors, start_new_session=True, **popen)
        try:
            deadline = time.monotonic() + 30
            while server.poll() is None and point.stat().st_dev == device:
                assert time.monotonic() < deadline, f"{point} was not mounted within 30 s"
                time.sleep(0.005)
            if server.poll() is not None:
                errors.seek(0)
                raise Unavailable(f"could not mount {point}: {errors.read()}")
            yield
        finally:
            # The server's death answers every request that is still waiting, a hung lock call included.
            server.kill()
            server.wait()
            subprocess.run(["fusermount3", "-u", "-z", "-q", point], check=False)
            errors.seek(0)
            sys.stderr.write(errors.read())


@contextmanager
def mounted(profile, backing, point, **overrides):
    """Mount `backing` at `point`, creating both if need be.

    Overrides are fields of profiles.Profile. A real program takes only `options`, a list of arguments.
    """
    backing, point = Path(backing).resolve(), Path(point).resolve()
    backing.mkdir(parents=True, exist_ok=True)
    point.mkdir(parents=True, exist_ok=True)
    start = real if profile in PROGRAMS else modelled
    with start(profile, backing, point, **overrides) as channel:
        yield Mount(point, backing, channel)


@contextmanager
def real(program, backing, point, options=()):
    require_fuse(program)
    with serving([*PROGRAMS[program], *options, backing, point], point):
        yield None


def mountpoint_arguments(profile, backing, point):
    """Only its command line shows how it was mounted."""
    flags = {"allow-delete": profile.unlink != EPERM, "allow-overwrite": not profile.overwrite}
    flags["incremental-upload"] = not profile.reopen
    bucket = f"b{zlib.crc32(bytes(backing))}" + ("" if profile.rename else "--use1-az4--x-s3")
    return [bucket, point, *(f"--{flag}" for flag, is_on in flags.items() if is_on)]


@contextmanager
def modelled(name, backing, point, **overrides):
    profile = profiles.resolve(name, **overrides)
    require_fuse()
    # A socket pair has no name to clean up, and its closing unmounts even if this process is killed.
    ours, theirs = Pipe()
    with ours, theirs:
        ours.send((profile, str(backing), str(point)))
        command = [sys.executable, "-m", "support.model_server", str(theirs.fileno())]
        executable = None
        if profile.out_of_view:
            if os.geteuid():
                raise Unavailable("only root can mount from another PID namespace")
            command = ["unshare", "--pid", "--fork", "--kill-child", *command]
        elif "Mountpoint" in profile.quirks:
            executable = sys.executable
            command = [
                Path(executable).with_name("mount-s3"),
                *command[1:],
                *mountpoint_arguments(profile, backing, point),
            ]
        env = {**os.environ, "FSSHIM": "0", "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        with serving(command, point, executable=executable, pass_fds=[theirs.fileno()], env=env, cwd="/"):
            theirs.close()
            yield ours

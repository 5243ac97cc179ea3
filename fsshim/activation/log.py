"""The site's log: one file of JSON lines for each process that has something to say. It never fails or holds up a job.

A thread that waits for a dead mount would keep its process from ending, so only a local disk is written from here.
"""

from __future__ import annotations

import os
import pwd
import sys
import time
from _json import encode_basestring_ascii as _quote

from ..base import late, report, settings, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname, join
from ..filesystem import mount_table, mounts, supervision
from .libraries import PATCHED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..filesystem import launching
else:
    launching = late.Module("fsshim.filesystem.launching")

FORMAT = 1
SUFFIX = ".jsonl"
# Where no scheduler names the job, its first process does.
OWN_JOB = "FSSHIM_JOB"
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID")
_MOST_RECORDS = 10_000  # from one process
_LONGEST_TEXT = 1000
_F_DUPFD = 0
# A module of fsshim.patches or fsshim.sessions -> the library that it serves
_SERVED = {
    **{each.name: each.name for each in PATCHED if each.distributions and each.name != "fcntl"},
    **{"hdf5": "h5py", "sqlite": "sqlite3", "sqlite3": "sqlite3"},
}
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | supervision.UNTRAPPED
_WRITER = """import os, sys
file = os.open(sys.argv[1], int(sys.argv[2]), 0o600)
while lines := os.read(0, 1 << 16):
    os.write(file, lines)
"""


class Log:
    def __init__(self, folder: str, is_job: bool) -> None:
        self._folder, self._is_job = folder, is_job
        self._file: _File | None = None
        self._count = 0
        # Each (mount, library, kind) that has been cured, or would have been.
        self._used: set[tuple[str, str, str]] = set()

    def write(self, outcome: str, path: str, kind: str, text: str, library: str | None) -> None:
        library = library or _library_in_use()
        mount = mounts.label(path) if path.startswith("/") else ""
        if outcome == report.CURED and ((mount, library, kind) in self._used or not self._is_job):
            return
        if outcome in (report.CURED, report.WOULD_CURE):
            self._used.add((mount, library, kind))
        self._count += 1
        if self._count > _MOST_RECORDS and outcome == report.WOULD_CURE:
            return
        if not self._file or self._file.owner != (system.getpid(), system.geteuid()):
            self._file = _File(self._folder)
        line = _line(
            user=self._file.user,
            job=job(),
            mount=mount,
            library=library,
            fallback=kind,
            outcome=outcome,
            path=_harmless(path) if path != mount else "",
            message=_harmless(text),
        )
        with ignoring():
            self._file.write(line)

    def job_failed(self, has_children: bool) -> None:
        """A child may have used a mount, and the summary puts the two together."""
        if self._used or has_children:
            self.write(report.FAILED, "", "", "", "python")


class _File:
    """Its name cannot be guessed, so nobody can put anything there first."""

    def __init__(self, folder: str) -> None:
        self.owner, self.user = (system.getpid(), system.geteuid()), _user()
        folder = mount_table.current().resolve(folder, on_disks_only=True)
        day = time.strftime("%Y%m%d", time.gmtime(system.wall_time()))
        self._path = join(folder, f"{day}-{system.geteuid()}-{system.urandom(8).hex()}{SUFFIX}")
        self.write = self._append if mounts.mount_of(folder).is_disk else self._send
        # Both ends of a pipe to a process that writes the file. Holding the reader's end rules out SIGPIPE.
        self._pipe: tuple[int, int] | None = None
        self._pipe_inode = 0
        self._has_writer = False

    def _append(self, line: bytes) -> None:
        descriptor = system.open(self._path, _FLAGS, 0o600)
        try:
            found = system.fstat(descriptor)
            if found.st_uid == system.geteuid() and found.st_nlink == 1:
                system.write(descriptor, line)
        finally:
            system.close(descriptor)

    def _send(self, line: bytes) -> None:
        """A line that finds the pipe full is dropped."""
        if not self._pipe or not all(map(self._is_our_pipe, self._pipe)):  # the job may close every descriptor
            self._pipe, self._has_writer = _high_pipe(), False
            self._pipe_inode = system.fstat(self._pipe[1]).st_ino
        system.write(self._pipe[1], line)
        if not self._has_writer and late.load(launching) and not launching.would_end_an_upload():
            arguments = ["-I", "-S", "-c", _WRITER, self._path, str(_FLAGS & ~os.O_NONBLOCK)]
            self._has_writer = bool(launching.start_detached(arguments, {0: self._pipe[0]}))

    def _is_our_pipe(self, descriptor: int) -> bool:
        found = attempt(system.fstat, descriptor)
        return found is not None and found.st_ino == self._pipe_inode


def _high_pipe() -> tuple[int, int]:
    """Not on the number of a standard stream that the job has closed."""
    ends = system.pipe()
    try:
        reading, writing = (system.fcntl(end, _F_DUPFD, 3) for end in ends)
    finally:
        for end in ends:
            system.close(end)
    for end in reading, writing:
        system.set_inheritable(end, False)
    system.set_blocking(writing, False)
    return reading, writing


def job() -> str:
    found = next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)
    pod = system.uname().nodename if "KUBERNETES_SERVICE_HOST" in os.environ else None
    return found or pod or os.environ.get(OWN_JOB) or f"{system.uname().nodename}:{system.urandom(4).hex()}"


def _library_in_use() -> str:
    """The library whose patch is running, or else the installed package that made the call."""
    frame: Any = sys._getframe()
    found = "python"
    while frame:
        package, layer, module, *_ = f"{frame.f_globals.get('__name__')}..".split(".")
        file = frame.f_code.co_filename
        if package == "fsshim":
            found = "native code" if layer == "native" else _SERVED.get(module, found)
        elif not file.startswith(("<frozen", dirname(os.__file__))) or "-packages/" in file:
            return package if found == "python" and "-packages/" in file and package != "__main__" else found
        frame = frame.f_back
    return found


def _line(**fields: str) -> bytes:
    seconds = system.wall_time()
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{int(seconds % 1 * 1e6):06}Z"
    fields = {"time": stamp, "host": system.uname().nodename, **fields}
    texts = "".join(f', "{name}": {_quote(value) if value else "null"}' for name, value in fields.items())
    return f'{{"version": {FORMAT}, "pid": {system.getpid()}{texts}}}\n'.encode()


def _user() -> str:
    try:
        return pwd.getpwuid(system.geteuid()).pw_name
    except KeyError:
        return str(system.geteuid())


def _harmless(text: str) -> str:
    words = [settings.without_password(word) if "://" in word else word for word in text.split(" ")]
    return " ".join(words)[:_LONGEST_TEXT]

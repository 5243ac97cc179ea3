"""Under `fsshim run --native`, repeating the calls that a signal interrupts on their way to the supervisor.

On a disk these calls never give EINTR, so Python does not repeat them. Such a call has done nothing yet.
"""

from __future__ import annotations

import errno
import os
import sys

from ...base import system
from ...filesystem import supervision

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...base.patcher import Function, Patcher

_CALLS = (
    "stat lstat listdir rename replace unlink remove rmdir mkdir link symlink chmod fchmod chown fchown lchown utime "
    "truncate setxattr getxattr listxattr removexattr execv execve getcwd getcwdb lseek"
).split()


def apply(module: Any, patcher: Patcher) -> None:
    makers = {**dict.fromkeys(_CALLS, _restarting), "scandir": _scanning}
    # The importer and fsshim itself go round `os`. Both would take an interrupted call for a missing file.
    importer: Any = sys.modules["_frozen_importlib_external"]
    importer_os = type(sys)("posix")
    vars(importer_os).update(vars(importer._os))
    for name, make in makers.items():
        for owner in (system, importer_os):
            setattr(owner, name, make(getattr(owner, name)))
        patcher.replace(module, name, make)
    vars(importer_os)["stat"] = supervision.untrapped_on_disks(importer_os.stat)
    for name in ("close", "dup", "dup2"):  # fsshim counts on no Python code running around its own
        patcher.replace(module, name, _restarting)
    patcher.set(importer, "_os", importer_os)


def _restarting(call: Function) -> Function:
    def restarting(*args: Any, **options: Any) -> Any:
        while True:
            try:
                return call(*args, **options)
            except InterruptedError as error:
                if error.errno != errno.EINTR:  # a signal handler has raised it
                    raise

    return restarting


def _scanning(scandir: Function) -> Function:
    return lambda *args, **options: _Scan(lambda: scandir(*args, **options))


class _Scan:
    """os.scandir's iterator. The real one closes at its first error, so this starts again and skips what it gave."""

    def __init__(self, start: Function) -> None:
        self._start = _restarting(start)
        self._entries = self._start()
        self._given: set[Any] = set()

    def __iter__(self) -> _Scan:
        return self

    def __next__(self) -> Any:
        while True:
            try:
                entry = next(self._entries)
            except InterruptedError as error:
                if error.errno != errno.EINTR:
                    raise
                self._entries = self._start()
            else:
                if entry.name not in self._given:
                    self._given.add(entry.name)
                    return _Entry(entry)

    def __enter__(self) -> _Scan:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _Entry:
    """Passes for an os.DirEntry, which cannot be subclassed."""

    __slots__ = ("_entry", "name", "path")

    def __init__(self, entry: os.DirEntry[Any]) -> None:
        self._entry, self.name, self.path = entry, entry.name, entry.path

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return os.DirEntry

    def __getattr__(self, name: str) -> Any:
        return _restarting(getattr(self._entry, name))

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return repr(self._entry)

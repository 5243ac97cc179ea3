"""The probe's experiments with locks. Each has a process to itself, whose end closes its files."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import errno
import fcntl
import os

from ..base import system
from ..base.errors import attempt, ignoring
from . import mounts
from .specimens import Unsupported, Untestable, created, store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    LockCall = Callable[[int, int], object]

_LOCK_SECONDS = 3


def _lock(call: LockCall, descriptor: int, operation: int) -> bool:
    """Make one lock call. The alarm kills this process, since NFS can hang even on a non-blocking one."""
    _signal.alarm(_LOCK_SECONDS)
    try:
        with ignoring(errno.EAGAIN, errno.EACCES):
            call(descriptor, operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB)
            return True
        return False
    finally:
        _signal.alarm(0)


def _exclusion(call: LockCall, path: str) -> str | None:
    descriptor = created(path).__enter__()
    if not _lock(call, descriptor, fcntl.LOCK_EX):
        raise Unsupported("refuses a lock that nobody holds")
    # Then it needs no rival, whose open a mount may hold up until the file is closed.
    kept_by_kernel = b"lock:" in (attempt(mounts.read_file, f"/proc/self/fdinfo/{descriptor}") or b"")
    if not kept_by_kernel and _rival_gets_it(call, path):
        raise Unsupported("grants a lock that is already held")
    _lock(call, descriptor, fcntl.LOCK_UN)
    return "kept by the kernel" if kept_by_kernel else None


def _rival_gets_it(call: LockCall, path: str) -> bool:
    rival = system.fork()
    if rival == 0:
        granted = False
        try:
            granted = _lock(call, system.open(path, os.O_RDONLY), fcntl.LOCK_SH)
        finally:
            system._exit(granted)
    return bool(system.waitpid(rival, 0)[1])


def _lock_existing(call: LockCall, path: str) -> None:
    """In a folder that cannot be written, all that can be tried is a shared lock on the file being read."""
    descriptor = attempt(system.open, path, os.O_RDONLY | os.O_NONBLOCK)
    if descriptor is None:
        raise Untestable("the file cannot be opened")
    if _lock(call, descriptor, fcntl.LOCK_SH):
        _lock(call, descriptor, fcntl.LOCK_UN)


CHECKS: dict[str, Callable[[str], object]] = {
    "flock": lambda path: _exclusion(system.flock, path),
    "fcntl": lambda path: _exclusion(system.lock_range, path),
    "flock-any-mode": lambda path: _lock(system.flock, system.open(store(path), os.O_RDONLY), fcntl.LOCK_EX),
}
ON_EXISTING: dict[str, Callable[[str], object]] = {
    "flock": lambda path: _lock_existing(system.flock, path),
    "fcntl": lambda path: _lock_existing(system.lock_range, path),
}

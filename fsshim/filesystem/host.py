"""Locks among the processes of this host, which need nothing from any mount.

Each is one byte of /dev/zero, locked through an open file description of its own. Every user can lock that
device, no cleaner deletes it, no job gets a private one, and the kernel lets go when the holder dies.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import posix
import struct
import sys
from typing import Iterator, NamedTuple

from .. import report, runtime
from . import mounts

if sys.platform == "darwin":
    _TABLE, _TEST, _SET, _SET_WAITING = "/tmp/fsshim.locks", 92, 90, 91
    _FLOCK, _FIELDS = struct.Struct("qqihh"), ("start", "length", "pid", "kind", "whence")
else:
    _TABLE, _TEST, _SET, _SET_WAITING = "/dev/zero", 36, 37, 38  # F_OFD_*, which Python 3.8 does not name
    _FLOCK, _FIELDS = struct.Struct("hhqqi4x"), ("kind", "whence", "start", "length", "pid")

_fcntl = getattr(fcntl.fcntl, "__wrapped__", fcntl.fcntl)  # never our own patch

_open_locks: set[HostLock] = set()
_entered: set[tuple[int, str]] = set()


class Request(NamedTuple):
    """C's struct flock."""

    kind: int
    start: int
    length: int
    whence: int = os.SEEK_SET
    pid: int = 0


class HostLock:
    """A description of the lock table, and whatever names are locked through it."""

    def __init__(self, table: str = _TABLE) -> None:
        self.inheritable = False
        self._descriptor = _open(table)
        self._file = posix.fstat(self._descriptor)
        _open_locks.add(self)

    def acquire(self, name: str, shared: bool = False, wait: bool = True) -> bool:
        return lock_byte(self._descriptor, _byte_of(name), shared, wait)

    def release(self, name: str) -> None:
        _fcntl(self._descriptor, _SET, pack_request(fcntl.F_UNLCK, _byte_of(name), 1))

    def close(self, unlock: bool = True) -> None:
        """Without `unlock`, a forked relative that shares the description keeps the locks."""
        if self in _open_locks:
            _open_locks.discard(self)
            if not self._is_open():
                return
            if unlock:
                unlock_all(self._descriptor)
            posix.close(self._descriptor)

    def _is_open(self) -> bool:
        """A daemon closes every descriptor, and then ours may be the number of a file of its own."""
        try:
            return os.path.samestat(posix.fstat(self._descriptor), self._file)
        except OSError:
            return False


@contextlib.contextmanager
def exclusive(name: str, table: str = _TABLE) -> Iterator[None]:
    with not_reentered(name):
        lock = HostLock(table)
        try:
            lock.acquire(name)
            yield
        finally:
            lock.close()


@contextlib.contextmanager
def not_reentered(name: str) -> Iterator[None]:
    """A signal handler or finalizer would wait for ever on a lock held by the code that it interrupted."""
    entry = (_thread.get_ident(), name)
    if entry in _entered:
        raise report.error(errno.EDEADLK, f"this thread is already busy with {name}")
    _entered.add(entry)
    try:
        yield
    finally:
        _entered.discard(entry)


def is_held(name: str, table: str = _TABLE) -> bool:
    return is_locked(table, _byte_of(name), 1)


def lock_byte(descriptor: int, position: int, shared: bool, wait: bool = False) -> bool:
    request = pack_request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, position, 1)
    while True:
        try:
            _fcntl(descriptor, _SET_WAITING if wait else _SET, request)
            return True
        except InterruptedError:
            continue
        except (BlockingIOError, PermissionError):
            return False


def unlock_all(descriptor: int) -> None:
    _fcntl(descriptor, _SET, pack_request(fcntl.F_UNLCK, 0, 0))


def is_locked(path: str, start: int, length: int) -> bool:
    try:
        descriptor = posix.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return is_locked_by_other(descriptor, start, length)
    finally:
        posix.close(descriptor)


def is_locked_by_other(descriptor: int, start: int, length: int) -> bool:
    answer = _fcntl(descriptor, _TEST, pack_request(fcntl.F_WRLCK, start, length))
    return bool(_FLOCK.unpack(answer)[_FIELDS.index("kind")] != fcntl.F_UNLCK)


def read_request(argument: object) -> Request | None:
    """The argument of a lock command. Callers often leave out the last fields, which are then taken for zero."""
    if not isinstance(argument, (bytes, bytearray, memoryview)):
        return None
    return Request(**dict(zip(_FIELDS, _FLOCK.unpack_from(bytes(argument).ljust(_FLOCK.size, b"\0")))))


@functools.lru_cache(maxsize=None)
def identity() -> str:
    """The same for two processes only if they share the lock table, and so can tell whether the other lives."""
    table = _open(_TABLE)
    found = posix.fstat(table)
    posix.close(table)
    return digest(boot(), os.uname().nodename, found.st_dev, found.st_ino)


@functools.lru_cache(maxsize=None)
def boot() -> str:
    try:
        return mounts.read_file("/proc/sys/kernel/random/boot_id").decode().strip()
    except OSError:
        return ""


def digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:20]


def new_token() -> str:
    """A name that is never used again. It does not come from `random`, which jobs seed."""
    return os.urandom(8).hex()


@functools.lru_cache(maxsize=256)
def pack_request(kind: int, start: int, length: int) -> bytes:
    request = Request(kind, start, length)
    return _FLOCK.pack(*[getattr(request, field) for field in _FIELDS])


@functools.lru_cache(maxsize=256)
def _byte_of(name: str) -> int:
    return int(digest(name)[:15], 16)


def _open(table: str) -> int:
    if table == "/dev/zero":
        return posix.open(table, os.O_RDWR)
    descriptor = posix.open(table, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if table == _TABLE:
        with contextlib.suppress(PermissionError):
            posix.fchmod(descriptor, 0o666)
    return descriptor


def _leave_to_parent() -> None:
    for lock in list(_open_locks):
        if not lock.inheritable:
            lock.close(unlock=False)
    _entered.clear()


runtime.at_fork(_leave_to_parent)

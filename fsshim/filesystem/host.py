"""Locks among the processes of this host, which need nothing from any mount.

Each is one byte of /dev/zero, locked through an open file description of its own. Every user can lock that
device, no cleaner deletes it, no job gets a private one, and the kernel lets go when the holder dies.
A private table is a file that serves in the same way. Where the kernel has no such locks, `flocks` stands in.
"""

from __future__ import annotations

import _io
import errno
import fcntl
import os
import sys
from functools import lru_cache, partial
from itertools import compress
from operator import methodcaller

from ..base import report, runtime, system  # noqa: F401 - runtime runs our steps at exit and after a fork
from ..base.errors import attempt, ignoring
from . import byte_locks, flocks, mounts, supervision

try:  # hashlib would load OpenSSL
    _sha256 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
except ImportError:
    from hashlib import sha256 as _sha256

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Sequence

_TABLE = "/tmp/fsshim.locks" if sys.platform == "darwin" else "/dev/zero"
# How long another program may keep a whole table locked before fsshim's locks are refused.
_INTRUDER_SECONDS = 5.0
# A job that closes a descriptor may count on getting its number again, whatever the timers' thread is doing.
_LOWEST = 32


_open_locks: set[HostLock] = set()
_intruded_at: dict[str, float] = {}


class HostLock:
    """One holder of any number of names. It lasts until `close`, which can be repeated if it is interrupted."""

    def __init__(self, table: str = _TABLE) -> None:
        self.inheritable = False
        self.names: set[str] = set()
        self.section: tuple[int, Sequence[str]] | None = None  # the thread and names of an `exclusive`
        self.ending: list[Callable[[], object]] = []
        self._table = table
        self._files: dict[str, tuple[int, tuple[int, ...]]] = {}  # path -> descriptor, and its inode and device

    def acquire(self, name: str, shared: bool = False, wait: bool = True, seconds: float | None = None) -> bool:
        """Take or convert it. `seconds` limits the wait."""
        _open_locks.add(self)
        for waited in system.attempts(system.FOREVER if seconds is None else seconds, longest_pause=0.02):
            if self._try(name, shared, wait=False):
                break
            is_intruded = has_description_locks() and self._meets_intruder(name)
            if not (wait or is_intruded):
                return False
            can_queue = has_description_locks() and not is_intruded and seconds is None
            if supervision.while_waiting:
                supervision.while_waiting(waited)
            elif can_queue and self._try(name, shared, wait=True):
                break
        else:
            return False
        _intruded_at.pop(self._table, None)
        self.names.add(name)
        return True

    def release(self, name: str) -> None:
        self.names.discard(name)
        if not has_description_locks():
            self._close(_file_of(name, self._table), unlock=True)
        elif (descriptor := self._descriptor(self._table)) is not None:
            byte_locks.unlock_byte(descriptor, _byte_of(name))

    def close(self, unlock: bool = True) -> None:
        """Without `unlock`, a forked relative that shares the description keeps the locks."""
        self.ending.clear()
        self.names.clear()
        for path in list(self._files) if self in _open_locks else ():
            self._close(path, unlock)
        _open_locks.discard(self)

    def _try(self, name: str, shared: bool, wait: bool) -> bool:
        if not has_description_locks():
            return self._try_file(_file_of(name, self._table), shared, name in self.names)
        descriptor = self._descriptor(self._table)
        if descriptor is None:
            descriptor = self._keep(self._table, _open(self._table))
        return byte_locks.lock_byte(descriptor, _byte_of(name), shared, wait)

    def _try_file(self, path: str, shared: bool, is_conversion: bool = False) -> bool:
        descriptor = self._descriptor(path)
        if descriptor is not None and is_conversion:
            try:
                return self._try_file(path + flocks.CONVERTING, False) and flocks.convert(descriptor, shared)
            finally:
                self._close(path + flocks.CONVERTING, unlock=True)
        self._close(path, unlock=True)  # left by a try that was interrupted
        for pause in flocks.PAUSES:
            system.sleep(pause) if pause else None
            descriptor = flocks.open_or_make(path)
            if descriptor is not None and flocks.lock(self._keep(path, descriptor), path, shared):
                return True
            self._close(path, unlock=True)
        return False

    def _keep(self, path: str, descriptor: int) -> int:
        if descriptor < _LOWEST and (moved := attempt(system.fcntl, descriptor, fcntl.F_DUPFD_CLOEXEC, _LOWEST)):
            system.close(descriptor)
            descriptor = moved
        self._files[path] = descriptor, system.fstat(descriptor)[1:3]
        return descriptor

    def _descriptor(self, path: str) -> int | None:
        """A daemon closes every descriptor, and then ours may be the number of a file of its own."""
        descriptor, file = self._files.get(path, (-1, ()))
        found = attempt(system.fstat, descriptor) if file else None
        return descriptor if found and found[1:3] == file else None

    def _close(self, path: str, unlock: bool) -> None:
        descriptor = self._descriptor(path)
        if descriptor is not None and unlock:
            _unlocking(descriptor)()
        system.close(descriptor) if self._files.pop(path, None) and descriptor is not None else None

    def _meets_intruder(self, name: str) -> bool:
        """fsshim locks single bytes. Anything wider is another program's, and may never end."""
        found = byte_locks.obstacle(self._files[self._table][0], _byte_of(name), 1)
        if found["kind"] == fcntl.F_UNLCK or found["length"] == 1:
            return False
        if system.now() - _intruded_at.setdefault(self._table, system.now()) > _INTRUDER_SECONDS:
            reason = "is locked by another program, so fsshim cannot lock anything; `lslocks` shows by which"
            report.notice(self._table, "intruder", reason)
            raise report.error(errno.ENOLCK, f"{self._table} {reason}")
        return True


def exclusive(names: str | Sequence[str], table: str = _TABLE, seconds: float | None = None) -> Any:
    """Lock names in turn for a `with` block. They end with the block, with `close()`, or when the result is dropped.

    No Python code runs to end them, so no exception can come in between.
    """
    names, thread = (names,) if isinstance(names, str) else names, system.thread_id()
    for other in list(_open_locks):
        section = other.section
        if section and section[0] == thread and (busy := set(names).intersection(section[1])):
            # A signal handler or finalizer would wait for ever on the code that it interrupted.
            raise report.error(errno.EDEADLK, f"this thread is already busy with {min(busy)}")
    lock = HostLock(table)
    try:
        lock.section = thread, names
        for name in names:
            if not lock.acquire(name, seconds=seconds):
                raise report.error(errno.EBUSY, f"waited {seconds:g} s for {name}")
        lock.ending.append(partial(_open_locks.discard, lock))
        for descriptor, _ in lock._files.values():
            lock.ending += _unlocking(descriptor), partial(system.close, descriptor)
        supervision.mark(lock.ending)  # a supervisor that served this thread's calls would wait for this very lock
        in_this_process = map(system.getpid().__eq__, iter(system.getpid, 0))
        block: Any = _io._RawIOBase()  # its __exit__ and its destructor call `close`
        block.close = partial([].extend, map(methodcaller("__call__"), compress(lock.ending, in_this_process)))
        return block
    except BaseException:
        lock.close()
        raise


def abandon_own() -> None:
    """End the `exclusive` blocks that this thread will never return to."""
    for lock in list(_open_locks):
        if lock.section and lock.section[0] == system.thread_id():
            lock.close()


def is_held(name: str, table: str = _TABLE) -> bool:
    if not has_description_locks():
        return flocks.is_held(_file_of(name, table))
    found = byte_locks.obstacle_in(table, _byte_of(name), 1)
    # Under another program's write lock on the whole table, nobody has any name.
    return found is not None and (found["length"] == 1 or found["kind"] == fcntl.F_RDLCK)


def is_held_here(name: str) -> bool:
    """By any thread of this process, in any table."""
    return any(name in lock.names for lock in list(_open_locks))


@lru_cache(maxsize=None)
def has_description_locks() -> bool:
    with ignoring(errno.ENOENT, errno.EACCES, errno.EPERM), _io.FileIO(_open(_TABLE)) as table:
        with ignoring():
            byte_locks.is_locked_by_other(table.fileno(), 0, 1)
            byte_locks.unlock_all(table.fileno())
            return True
    return False


@lru_cache(maxsize=None)
def identity() -> str:
    """The same for two processes only if they share the lock table, and so can tell whether the other lives."""
    found = system.stat(_TABLE if has_description_locks() else _shared_folder())
    return digest(boot(), system.uname().nodename, found.st_dev, found.st_ino)


@lru_cache(maxsize=None)
def boot() -> str:
    return (attempt(mounts.read_file, "/proc/sys/kernel/random/boot_id") or b"").decode().strip()


def digest(*parts: object) -> str:
    return str(_sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:20])


def new_token() -> str:
    """A name that is never used again. It does not come from `random`, which jobs seed."""
    return system.urandom(8).hex()


@lru_cache(maxsize=256)
def _byte_of(name: str) -> int:
    return int(digest(name)[:15], 16)


def _file_of(name: str, table: str) -> str:
    return f"{_shared_folder() + '/fsshim-lock' if table == _TABLE else table}.{digest(name)}"


@lru_cache(maxsize=None)
def _shared_folder() -> str:
    return "/dev/shm" if system.access("/dev/shm", os.W_OK) else "/tmp"


def _unlocking(descriptor: int) -> Callable[[], object]:
    """A close is not enough, since a child that was forked this instant may have the description too."""
    if has_description_locks():
        return partial(system.fcntl, descriptor, byte_locks.SET, byte_locks.pack_request(fcntl.F_UNLCK, 0, 0))
    return partial(system.flock, descriptor, fcntl.LOCK_UN)


def _open(table: str) -> int:
    if table == "/dev/zero":
        return system.open(table, os.O_RDWR)
    descriptor = system.open(table, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if table == _TABLE:
        attempt(system.fchmod, descriptor, 0o666)
    return descriptor


def after_fork_in_child() -> None:
    for lock in list(_open_locks):
        if not lock.inheritable:
            lock.close(unlock=False)

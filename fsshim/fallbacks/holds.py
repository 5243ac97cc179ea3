"""flock and lockf on descriptors, with the kernel's rules for when such a lock ends."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import posix
import threading
import time
from typing import Callable

from .. import report
from ..filesystem import kinds, mounts, probe
from . import descriptors, lifecycle, locks, transfer
from .locks import FCNTL, FLOCK
from .staging import attaching, opening, pending
from .staging.copies import Copy

# Makes the kernel's call for this family of locks, with any descriptor and operation.
Native = Callable[[int, int], None]

# A close from C is found by looking, so a rival waits a few looks before it believes that the lock is held.
_LOOK_SECONDS = 0.02
_GRACE_SECONDS = 0.06

_holds: list[Hold] = []
_table_mutex = threading.RLock()
_tags = itertools.cycle(range(1, 64))


class Hold:
    """A lock that fsshim keeps on behalf of a descriptor."""

    def __init__(self, descriptor: int, path: str, family: str, plan: locks.Plan) -> None:
        self.descriptor, self.path, self.family = descriptor, path, family
        self.inode = posix.fstat(descriptor).st_ino
        self.lock = locks.Lock(path, family, plan, inheritable=family == FLOCK)
        # Another description of the file, where the kernel cannot lock the caller's own.
        self.stand_in: int | None = None
        self.copy: Copy | None = None
        self.mutex = threading.RLock()
        self.callers = 0
        if not descriptors.tag_of(descriptor):
            in_use = {hold.tag for hold in _holds}
            descriptors.set_tag(descriptor, next(t for n, t in enumerate(_tags) if t not in in_use or n > 64))
        self.tag: int = descriptors.tag_of(descriptor)

    def is_through(self, descriptor: int) -> bool:
        try:
            if descriptors.tag_of(descriptor) != self.tag:
                return False
            return descriptor == self.descriptor or posix.fstat(descriptor).st_ino == self.inode
        except OSError:
            return False

    def is_open(self) -> bool:
        """A flock lasts until the last duplicate is closed. A lockf ends with the first close."""
        if self.is_through(self.descriptor):
            return True
        taken = {hold.descriptor for hold in _holds}
        for other in descriptors.own() if self.family == FLOCK else ():
            if other not in taken and self.is_through(other):
                self.descriptor = other
                lifecycle.when_closed(other, sweep)
                return True
        return False

    def end(self, unlock: Native | None) -> None:
        """`unlock` is None after a close, which leaves the lock to any forked relative."""
        try:
            copy = opening.copy_behind(self.descriptor) if unlock else self.copy
            if copy and self.lock.shared is False:
                pending.sync(copy, rows_too=False)  # the next holder must find what this one wrote
        finally:
            self.lock.release() if unlock else self.lock.leave()
            self.drop_stand_in(unlock)

    def drop_stand_in(self, unlock: Native | None) -> None:
        stand_in, self.stand_in = self.stand_in, None
        if stand_in is not None:
            with contextlib.suppress(OSError), transfer.closing(stand_in):
                if unlock:
                    unlock(stand_in, fcntl.LOCK_UN)


def real_path(descriptor: int) -> str | None:
    """The path to lock for a descriptor, which is never that of a copy; None on a local disk."""
    with contextlib.suppress(OSError):
        staged = attaching.target_of(mounts.descriptor_path(descriptor))
        if staged:
            return staged[1]
    return mounts.locate(descriptor, for_locks=True)


def call(family: str, descriptor: int, operation: int, native: Native) -> None:
    """One flock, or one lockf of the whole file. `operation` is a valid one."""
    sweep()
    path = real_path(descriptor)
    hold = _find(family, descriptor, path)
    if hold and operation & fcntl.LOCK_UN:
        return _unlock(hold, descriptor, native)
    plan = locks.plan(path, family) if path else None
    if not path or not plan:
        return native(descriptor, operation)
    if operation & fcntl.LOCK_UN:
        return native(descriptor, operation) if plan.kernel else None
    if family == FCNTL:
        _check_open_mode(descriptor, operation)
    if plan.kernel and not plan.own and not hold:
        try:
            return native(descriptor, operation)
        except OSError as error:
            if error.errno != errno.EBADF or family != FLOCK or not _has_open_mode_rule(path):
                raise
    elif not plan.kernel and not plan.own:
        return None
    with _table_mutex:
        hold = _find(family, descriptor, path) or Hold(descriptor, path, family, plan)
        hold.callers += 1
        if hold not in _holds:
            _holds.append(hold)
    try:
        if not hold.mutex.acquire(blocking=not operation & fcntl.LOCK_NB):
            raise _busy()
        with contextlib.ExitStack() as stack:
            stack.callback(hold.mutex.release)
            _lock(hold, descriptor, operation, plan, native)
    finally:
        with _table_mutex:
            hold.callers -= 1
            if hold.lock.shared is None and hold.stand_in is None and not hold.callers:
                _forget(hold, descriptor)
    lifecycle.when_closed(descriptor, sweep)
    _watcher.start()


def call_on_range(descriptor: int, operation: int, native: Callable[[], None]) -> None:
    """fsshim's lock covers whole files. A range is for the kernel to honour, or is refused."""
    path = real_path(descriptor)
    plan = locks.plan(path, FCNTL) if path else None
    if not path or not plan:
        return native()
    if not plan.kernel and not plan.own:
        return None
    mount = mounts.mount_of(path).point
    if not plan.kernel or opening.copy_behind(descriptor) or _find(FCNTL, descriptor, path):
        raise report.error(errno.ENOLCK, f"a byte range cannot be locked here on {mount}; lock the whole file", path)
    if plan.backend and not operation & fcntl.LOCK_UN:
        report.fallback(mount, "byte ranges", "locks byte ranges on this host only; lock whole files to reach others")
    native()


def is_whole_file(descriptor: int, length: int, start: int, whence: int) -> bool:
    at_start = whence == os.SEEK_SET or (whence == os.SEEK_CUR and posix.lseek(descriptor, 0, os.SEEK_CUR) == 0)
    return at_start and length == start == 0


def sweep() -> None:
    """End the holds whose descriptors have been closed."""
    with _table_mutex:
        closed = [hold for hold in _holds if not hold.callers and not hold.is_open()]
        for hold in closed:
            _holds.remove(hold)
    for hold in closed:
        try:
            hold.end(None)
        except OSError as error:
            pending.failures[hold.path] = error


def _find(family: str, descriptor: int, path: str | None) -> Hold | None:
    holds = [hold for hold in _holds if hold.family == family]
    if family == FCNTL:
        return next((hold for hold in holds if hold.path == path or hold.is_through(descriptor)), None)
    holds.sort(key=lambda hold: hold.descriptor != descriptor)
    return next((hold for hold in holds if hold.is_through(descriptor)), None)


def _lock(hold: Hold, descriptor: int, operation: int, plan: locks.Plan, native: Native) -> None:
    shared, wait = bool(operation & fcntl.LOCK_SH), not operation & fcntl.LOCK_NB
    before = hold.lock.shared
    if before == shared:
        return
    if before and hold.family == FLOCK:
        hold.lock.release()  # as the kernel does, so that two upgrades cannot wait for each other
        before = None
    hold.copy = opening.copy_behind(descriptor)
    if before is False and hold.copy:
        pending.sync(hold.copy, rows_too=False)
    with contextlib.ExitStack() as stack:
        if before and wait:
            upgrade = locks.Lock(hold.path, "upgrade", plan)
            if not upgrade.acquire(wait=False):
                raise OSError(errno.EDEADLK, os.strerror(errno.EDEADLK))
            stack.callback(upgrade.release)
        if plan.kernel:
            _lock_in_kernel(hold, descriptor, operation, native)
        try:
            _lock_own(hold.lock, shared, wait)
        except BaseException:
            if plan.kernel and before is None:
                hold.drop_stand_in(native)
                native(descriptor, fcntl.LOCK_UN)
            elif plan.kernel and not hold.copy:
                native(descriptor, fcntl.LOCK_SH)
            raise
    if before is None and plan.own:
        opening.catch_up(descriptor, hold.path)


def _lock_own(lock: locks.Lock, shared: bool, wait: bool) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not lock.acquire(shared, wait):
        if time.monotonic() > deadline:
            raise _busy()
        time.sleep(_LOOK_SECONDS / 2)


def _lock_in_kernel(hold: Hold, descriptor: int, operation: int, native: Native) -> None:
    """So that processes without fsshim are kept out too."""
    hold.drop_stand_in(native)
    if hold.copy:
        # Mountpoint refuses to overwrite a file that is open, and lockf needs a descriptor that can write.
        if hold.family == FCNTL or kinds.kind_of(mounts.mount_of(hold.path)).name == kinds.MOUNTPOINT:
            return
        with contextlib.suppress(FileNotFoundError):
            hold.stand_in = posix.open(hold.path, os.O_RDONLY)
    else:
        try:
            return native(descriptor, operation)
        except OSError as error:
            if error.errno != errno.EBADF or hold.family != FLOCK or not _has_open_mode_rule(hold.path):
                raise
        native(descriptor, fcntl.LOCK_UN)
        try:
            hold.stand_in = posix.open(hold.path, os.O_RDONLY if operation & fcntl.LOCK_SH else os.O_WRONLY)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS, errno.EISDIR):
                raise
            remark = "grants an exclusive flock only to writers; for a file that cannot be written it covers this host"
            report.fallback(mounts.mount_of(hold.path).point, "flock on an unwritable file", remark)
            return native(descriptor, operation ^ (fcntl.LOCK_EX | fcntl.LOCK_SH))
    if hold.stand_in is not None:
        try:
            native(hold.stand_in, operation)
        except BaseException:
            hold.drop_stand_in(None)
            raise


def _has_open_mode_rule(path: str) -> bool:
    answer = probe.ask(path, ["flock-any-mode"])["flock-any-mode"]
    # In a folder that cannot be probed, an open descriptor and EBADF from a working flock leave no other reading.
    if answer.works:
        return False
    remark = "ties flock to the open mode; locking through a second descriptor"
    report.fallback(mounts.mount_of(path).point, "flock open mode", remark)
    return True


def _unlock(hold: Hold, descriptor: int, native: Native) -> None:
    with hold.mutex:
        with _table_mutex:
            _forget(hold, descriptor)
        hold.descriptor = descriptor
        try:
            hold.end(native)
        finally:
            if hold.lock.plan.kernel:
                native(descriptor, fcntl.LOCK_UN)


def _forget(hold: Hold, descriptor: int) -> None:
    if hold in _holds:
        _holds.remove(hold)
    if hold.is_through(descriptor) and not any(other.is_through(descriptor) for other in _holds):
        descriptors.set_tag(descriptor, 0)


def _check_open_mode(descriptor: int, operation: int) -> None:
    refused = os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == refused and descriptor not in opening.streaming:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))


def _busy() -> OSError:
    return OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


def _in_child() -> None:
    global _table_mutex
    _table_mutex = threading.RLock()
    _holds[:] = [hold for hold in _holds if hold.family == FLOCK and hold.lock.shared is not None]
    for hold in _holds:
        hold.mutex, hold.callers, hold.copy = threading.RLock(), 0, None
    if _holds:
        _watcher.start()


_watcher = lifecycle.Ticker(_LOOK_SECONDS, sweep, lambda: _holds)
os.register_at_fork(after_in_child=_in_child)

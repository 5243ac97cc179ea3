"""A supervised job's lock on a file, as everybody else meets it."""

from __future__ import annotations

import errno
import fcntl
import os
import threading

from ... import locks
from ...base import system
from ...base.errors import attempt, ignoring
from ...calls.locking.kernel import KernelLock
from ...filesystem import byte_locks, kinds, probe
from ...locks import FCNTL, FLOCK
from ...locks.mode import FREE, SHARED, LockMode
from .. import seccomp
from .holders import KINDS


class WholeFileLock:
    """fsshim's lock on a path, and the kernel's too where that works, for programs that run without fsshim."""

    def __init__(self, path: str, family: str) -> None:
        self.path, self._family = path, family
        self.own = locks.Lock(path, family)
        self._in_kernel: tuple[KernelLock, int] | None = None
        # A thread waits in line for it, so that the caller can be interrupted. Meanwhile it is that thread's.
        self.is_queued = False
        self.mode = FREE

    def try_for(self, shared: bool, changed: threading.Condition | None = None) -> bool:
        """If it is busy and `changed` is given, join the line, and notify that when the turn has come."""
        if self.is_queued:
            return False
        if not self.own.acquire(shared, wait=False):
            if changed and self.mode is FREE:
                self.is_queued = True
                threading.Thread(target=self._queue, args=(shared, changed), daemon=True).start()
            return False
        granted = False
        try:
            granted = self._lock_in_kernel(shared)
        finally:
            if not granted and self.mode is FREE:
                self.release()
            elif not granted and self.mode is SHARED:
                self.own.acquire(shared=True)
                self._lock_in_kernel(shared=True)
        self.mode = LockMode.of(shared) if granted else self.mode
        return granted

    def release(self) -> None:
        if not self.is_queued:
            self.mode = FREE
            self.leave_kernel()
            self.own.release()

    def follow(self, path: str) -> WholeFileLock:
        """The file has a new name, and so has its lock, unless somebody has that one."""
        if self.mode is not FREE:
            self.own.follow(path)
            self.leave_kernel()
        successor = WholeFileLock(path, self._family)
        if self.is_queued or (self.mode is not FREE and not attempt(successor.try_for, self.mode is SHARED)):
            self.path = path
            return self
        self.release()
        return successor

    def leave_kernel(self) -> None:
        if self._in_kernel:
            (kernel, stand_in), self._in_kernel = self._in_kernel, None
            attempt(kernel.unlock, stand_in)  # a FUSE daemon hears of the close only later
            attempt(system.close, stand_in)

    def _queue(self, shared: bool, changed: threading.Condition) -> None:
        attempt(self.own.acquire, shared)
        with changed:
            self.is_queued = False
            changed.notify_all()

    def _lock_in_kernel(self, shared: bool) -> bool:
        if not self.own.plan.kernel or kinds.has(self.path, kinds.Quirk.READER_BLOCKS_OVERWRITE):
            return True
        self.leave_kernel()
        # Where the file cannot be opened for writing, a shared fcntl lock at least keeps writers out.
        needs_writer = self._family == FCNTL and not shared
        may_write = needs_writer and not probe.missing(self.path, *probe.IN_PLACE)
        stand_in = attempt(system.open, self.path, os.O_RDWR) if may_write else None
        if stand_in is None:
            stand_in, shared = attempt(system.open, self.path, os.O_RDONLY), shared or needs_writer
        if stand_in is None:
            return True
        kernel = KernelLock(self.path, self._family, _flock if self._family == FLOCK else _lock_description)
        self._in_kernel = kernel, stand_in
        with ignoring(errno.EAGAIN, errno.EACCES):
            kernel.lock(stand_in, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, is_copy=False)
            return True
        return False


def _flock(descriptor: int, operation: int) -> None:
    seccomp.checked(seccomp.libc.flock(descriptor, operation))


def _lock_description(descriptor: int, operation: int) -> None:
    """Not lockf, whose lock would end at our next close of that file."""
    request = byte_locks.pack_request(KINDS[operation & ~fcntl.LOCK_NB], 0, 0)
    seccomp.checked(seccomp.libc.fcntl(descriptor, seccomp.F_OFD_SETLK, request))

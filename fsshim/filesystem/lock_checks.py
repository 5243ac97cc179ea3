"""The probe's experiments with locks. They have a process each, unless the job cannot start one."""

from __future__ import annotations

import errno
import fcntl
import os

from ..base import system
from ..base.errors import attempt, is_failed_call
from . import mounts
from .specimens import REFUSALS, Hangs, Unsupported, Untestable, created, opened, preparing, store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

NAMES = ("flock", "fcntl", "flock-any-mode")
# The exit status of a rival that got the lock.
_GRANTED = 255


class LockCheck:
    """One of NAMES. A call that gets no answer in `hang_seconds` is given up."""

    def __init__(self, name: str, hang_seconds: float, may_fork: bool) -> None:
        self._name, self._hang_seconds, self._may_fork = name, hang_seconds, may_fork
        self._call: Callable[[int, int], object] = system.lock_range if name == "fcntl" else system.flock

    def on_new_file(self, path: str) -> dict[str, object] | None:
        if self._name == "flock-any-mode":
            with opened(store(path)) as descriptor:
                self._lock(descriptor, fcntl.LOCK_EX)
            return None
        with created(path) as descriptor:
            if not self._lock(descriptor, fcntl.LOCK_EX):
                raise Unsupported("refuses a lock that nobody holds")
            # Then it needs no rival, whose open a mount may hold up until the file is closed.
            kept_by_kernel = b"lock:" in (attempt(mounts.read_file, f"/proc/self/fdinfo/{descriptor}") or b"")
            if not kept_by_kernel and self._rival_gets_it(path):
                raise Unsupported("grants a lock that is already held")
            self._lock(descriptor, fcntl.LOCK_UN)
        return {"kept_by_kernel": True, "remark": "kept by the kernel"} if kept_by_kernel else None

    def on_existing_file(self, path: str) -> None:
        """In a folder that cannot be written, all that can be tried is a shared lock on the file being read."""
        with preparing():
            file = opened(path, os.O_RDONLY | os.O_NONBLOCK)
        with file as descriptor:
            if self._lock(descriptor, fcntl.LOCK_SH):
                self._lock(descriptor, fcntl.LOCK_UN)

    def _lock(self, descriptor: int, operation: int) -> bool:
        """One call, from another thread, since NFS can hang even on a non-blocking one."""
        errors: list[int] = []

        def call() -> None:
            try:
                self._call(descriptor, operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB)
                errors.append(0)
            except OSError as error:
                errors.append(error.errno or errno.EIO)

        system.start_thread(call, ())
        if not system.wait_until(lambda: errors, self._hang_seconds):
            with preparing():
                system.fstatvfs(descriptor)  # which no client caches, so it waits if the whole mount has stalled
            if not system.wait_until(lambda: errors, 1):
                raise Hangs
        if errors[0] not in (0, errno.EAGAIN, errno.EACCES):
            raise OSError(errors[0], os.strerror(errors[0]))
        return not errors[0]

    def _rival_gets_it(self, path: str) -> bool:
        if not self._may_fork:
            raise Untestable("no process could be started to try it")
        rival = system.fork()
        if rival == 0:
            status = errno.EIO
            try:
                status = _GRANTED if self._lock(system.open(path, os.O_RDONLY), fcntl.LOCK_SH) else 0
            except OSError as error:
                status = 0 if is_failed_call(error, *REFUSALS) else errno.EIO  # some let no reader near a writer
            finally:
                system._exit(status)
        status = os.WEXITSTATUS(system.waitpid(rival, 0)[1])
        if status == errno.EIO:
            raise Untestable("a second process could not try it")
        return status == _GRANTED

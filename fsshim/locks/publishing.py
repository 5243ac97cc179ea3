"""fsshim's own locks around publishing and moving."""

from __future__ import annotations

import contextlib
import errno
from typing import Iterable, Iterator

from ..base import report, system
from . import choice, claims
from .lock import Lock, active


@contextlib.contextmanager
def holding(paths: Iterable[str], wait: bool = True, dry_run: bool = False) -> Iterator[None]:
    """Hold the PUBLISH locks on `paths`. Everybody takes them in one order. A dry run only looks at lock files."""
    locks = [Lock(path, choice.PUBLISH) for path in sorted(set(paths))]
    try:
        try:
            for lock in locks:
                _take_for_publishing(lock, wait, dry_run)
            yield
        finally:
            _release(locks)
    except BaseException:  # which may have come in the middle of that
        _release(locks)
        raise


def abandon_own() -> None:
    """End the holds that this thread will never return to, as when a signal handler calls os._exit."""
    _release([lock for lock in list(active) if (lock.family, lock.thread) == (choice.PUBLISH, system.thread_id())])


def _take_for_publishing(lock: Lock, wait: bool, dry_run: bool) -> None:
    if any((other.path, other.family, other.thread) == (lock.path, lock.family, lock.thread) for other in {*active}):
        # A signal handler or finalizer would wait for ever on the code that it interrupted.
        raise report.error(errno.EDEADLK, f"this thread is already busy with {lock.path}")
    is_taken = False
    if dry_run and lock.plan.backend == choice.FILES:
        lock.plan = lock.plan._replace(backend=None)
        is_taken = claims.FolderLease(claims.folder_for(lock.path, choice.PUBLISH)).has_live_claims()
    if is_taken or not lock.acquire(wait=wait, patient=True):
        raise report.error(errno.EAGAIN, "another process is writing it", lock.path)


def _release(locks: list[Lock]) -> None:
    for lock in reversed(locks):
        lock.release()

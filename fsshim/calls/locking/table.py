"""The one table of locks that fsshim keeps on behalf of descriptors, and the rules for waiting that they share.

Its entries differ in how they hear of a close: `holds.Hold` is for this process's descriptors, and the supervisor's
`LockedFile` for those of its job.
"""

from __future__ import annotations

import errno
import os
from typing import Callable, Iterator, TypeVar

from ... import locks
from ...base import runtime, system

# A close from C goes past every patch and most traps, and is found by looking.
LOOK_SECONDS = 0.02
# So a holder may have closed its descriptor and not yet have noticed.
GRACE_SECONDS = 3 * LOOK_SECONDS


class Entry:
    def look(self, wanted_path: str | None) -> None:
        """End the locks of descriptors that were closed. If another thread is at it, wait only for `wanted_path`."""
        raise NotImplementedError


Kind = TypeVar("Kind", bound=Entry)

entries: set[Entry] = set()


def add(entry: Entry) -> None:
    entries.add(entry)
    _watcher.start()


def all_of(kind: type[Kind]) -> list[Kind]:
    return [entry for entry in list(entries) if isinstance(entry, kind)]


def sweep(wanted_path: str | None = None) -> None:
    for entry in list(entries):
        entry.look(wanted_path)


def tries(wait: bool, pause: Callable[[float], object]) -> Iterator[None]:
    """Yield for each try at a lock. For a caller who does not wait, raise EAGAIN after one beyond the grace time."""
    deadline = system.now() + GRACE_SECONDS
    while True:
        is_last = not wait and system.now() > deadline
        yield
        if is_last:
            raise failure(errno.EAGAIN)
        pause(LOOK_SECONDS)


class Upgrade:
    """Of two holders that each wait for the other's shared lock to end, the second gets EDEADLK, on any host."""

    def __init__(self) -> None:
        self._turn: locks.Lock | None = None

    def begin(self, shared_lock: locks.Lock) -> None:
        self._turn = self._turn or locks.Lock(shared_lock.path, "upgrade", shared_lock.plan)
        if not self._turn.acquire(wait=False):
            raise failure(errno.EDEADLK)

    def end(self) -> None:
        if self._turn:
            self._turn.release()


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


_watcher = runtime.Timer(LOOK_SECONDS, sweep, lambda: entries)

"""Clearing scratch of what holds no data, of caches, and of the repeats of a crash loop."""

from __future__ import annotations

import collections
import errno
import functools
import os

from ..base import report, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import join
from ..filesystem import hidden, scratch
from . import entries, writing
from .copy import Copy
from .state import Content, Kind, Users

# Of the unfinished copies of one file, so many are kept for a person to salvage. Whole ones are never deleted.
_TORN_COUNT = 8
_AMPLE_ROOM = 4 << 30
# With less room than that, there must be so many times as much as the caches take.
_CACHE_SHARE = 16


def sweep_once() -> None:
    _sweep_once(scratch.root())


@functools.lru_cache(maxsize=None)
def _sweep_once(root: str) -> None:
    failed = attempt(sweep, root)
    if failed:
        report.warn(f"an earlier job could not publish {', '.join(failed[:3])}; `{report.command('recover')}` does")


def sweep(root: str) -> list[str]:
    """Return the files that failed to be published, and whose writers have gone."""
    torn: collections.Counter[str | None] = collections.Counter()
    failed = []
    for copy in map(Copy, sorted(entries.all_folders(root), key=modified, reverse=True)):
        with ignoring(errno.EBUSY, errno.EDEADLK), copy.locked(seconds=0) as ledger:
            if ledger is None:
                if not system.access(join(copy.folder, entries.LEDGER), os.F_OK):
                    copy.remove()
                continue
            status = copy.status(ledger)
            if status.users is Users.NONE and not status.has_live_writer:
                torn[ledger.target] += status.content is Content.TORN
                if status.content is Content.CLEAN or (
                    status.content is Content.TORN and torn[ledger.target] > _TORN_COUNT
                ):
                    copy.remove(ledger)
                elif status.failure:
                    failed.append(str(ledger.target))
    for name in hidden.names_in(join(root, entries.FOLDER)):
        if not system.access(join(root, entries.FOLDER, name), os.F_OK):
            attempt(system.unlink, join(root, entries.FOLDER, name))  # an index that leads nowhere
    return failed


def make_room(size: int) -> None:
    """Remove the copies that are only caches, if they could be in the way of one that starts with `size` bytes.

    A copy grows unseen, so this process's own go well before the room has run out.
    """
    spare = scratch.free_bytes() - size
    if spare >= _AMPLE_ROOM:
        return
    reopened = [found for found in list(writing.watches.values()) if found.closed_at]
    idle = [found.copy for found in reopened]
    if spare < 0:
        idle = [Copy(folder) for root in scratch.existing_roots() for folder in entries.all_folders(root)]
    elif sum(found.ledger.synced_size for found in reopened) * _CACHE_SHARE < spare:
        return
    for copy in idle:
        with ignoring(), copy.locked(seconds=0) as ledger:
            if ledger and ledger.kind is Kind.LOG:
                copy.retire(ledger)


def modified(folder: str) -> float:
    found = attempt(system.stat, folder)
    return found.st_mtime if found else 0.0

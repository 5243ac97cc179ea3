"""Clearing scratch of what holds no data, and of the repeats of a crash loop."""

from __future__ import annotations

import collections
import errno
import functools
import os
import stat

from ..base import report, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import join
from ..filesystem import hidden, host, scratch
from . import entries, keeper
from .copy import KEPT, WHOLE, Copy
from .entries import Ledger

# Of the unfinished copies of one file, so many are kept for a person to salvage. Whole ones are never deleted.
_TORN_COUNT = 8


def sweep_once() -> None:
    _sweep_once(scratch.root())


@functools.lru_cache(maxsize=None)
def _sweep_once(root: str) -> None:
    failed = attempt(sweep, root)
    if failed:
        report.warn(f"an earlier job could not publish {', '.join(failed[:3])}; `{report.command('recover')}` does")


def sweep(root: str) -> list[str]:
    """Return the files that a keeper failed to publish after their writer had gone."""
    torn: collections.Counter[str | None] = collections.Counter()
    failed = []
    for copy in map(Copy, sorted(entries.all_folders(root), key=modified, reverse=True)):
        with ignoring(errno.EBUSY, errno.EDEADLK), copy.locked(seconds=0) as ledger:
            if ledger is None:
                if not system.access(join(copy.folder, entries.LEDGER), os.F_OK):
                    copy.remove()
            elif is_abandoned(copy, ledger) and not copy.live_writers(ledger):
                torn[ledger.target] += has_data(copy, ledger) and not is_whole(copy, ledger)
                if not has_data(copy, ledger) or (torn[ledger.target] > _TORN_COUNT and not is_whole(copy, ledger)):
                    copy.remove(ledger)
                elif copy.note(keeper.FAILURE):
                    failed.append(str(ledger.target))
    for name in hidden.names_in(join(root, entries.FOLDER)):
        if not system.access(join(root, entries.FOLDER, name), os.F_OK):
            attempt(system.unlink, join(root, entries.FOLDER, name))  # an index that leads nowhere
    return failed


def is_abandoned(copy: Copy, ledger: Ledger) -> bool:
    return bool(ledger.state or not copy.live_writers(ledger)) if ledger.is_tree else not copy.is_open(ledger)


def has_data(copy: Copy, ledger: Ledger) -> bool:
    if ledger.is_tree:
        return any(not stat.S_ISDIR(found.st_mode) for _, found in hidden.visible_below(copy.data, follow=False))
    return system.access(copy.local(ledger), os.F_OK) and (bool(ledger.state) or copy.is_dirty(ledger))


def is_whole(copy: Copy, ledger: Ledger) -> bool:
    if ledger.is_tree and not ledger.state:
        return bool(ledger.order) and ledger.boot == host.boot()
    return copy.state(ledger) in (WHOLE, KEPT)


def modified(folder: str) -> float:
    found = attempt(system.stat, folder)
    return found.st_mtime if found else 0.0

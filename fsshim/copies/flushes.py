"""A library's last flush, where publishing it was put off: the copy's stamp then, and a duplicate of its bytes."""

from __future__ import annotations

import errno
import os

from ..base import runtime, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import join
from ..filesystem import scratch
from ..publish import transfer
from . import entries
from .entries import Entry
from .ledger import Ledger

_STAMP, _SNAPSHOT = "flushed", "snapshot"


def put_off(entry: Entry, ledger: Ledger) -> None:
    entry.set_note(_STAMP, entries.backdate(entry.local(ledger)))
    if runtime.can_afford_publishing():  # the next write would spoil it
        started = system.now()
        _take_snapshot(entry, ledger)
        runtime.count_publishing(started)


def is_waiting(entry: Entry) -> bool:
    return system.access(join(entry.folder, _STAMP), os.F_OK)


def is_latest(entry: Entry, ledger: Ledger) -> bool:
    """Whether nothing has been written since."""
    return bool(entry.note(_STAMP) == entries.stamp(entry.local(ledger)))


def source(entry: Entry, ledger: Ledger) -> str | None:
    """A file that holds the waiting flush, if there can be one."""
    if not is_waiting(entry):
        return None
    _take_snapshot(entry, ledger)
    return join(entry.folder, _SNAPSHOT) if system.access(join(entry.folder, _SNAPSHOT), os.F_OK) else None


def forget(entry: Entry) -> None:
    if is_waiting(entry):
        entry.set_note(_SNAPSHOT, None)
        entry.set_note(_STAMP, None)


def _take_snapshot(entry: Entry, ledger: Ledger) -> None:
    """Duplicate the copy, unless it has been written since the flush."""
    live, snapshot, stamp = entry.local(ledger), join(entry.folder, _SNAPSHOT), entry.note(_STAMP)
    # With room to spare, or the writer could be the one to run out.
    if entries.stamp(live) == stamp != attempt(entries.stamp, snapshot) and 2 * stamp[0] < scratch.free_bytes():
        try:
            with ignoring(errno.ENOSPC, errno.EDQUOT, errno.EIO):
                entries.fetch({f"{snapshot}.new": transfer.Piece(live, 0, stamp[0])}, str(ledger.target))
                if entries.backdate(f"{snapshot}.new", stamp[1]) == entries.stamp(live):
                    system.rename(f"{snapshot}.new", snapshot)
        finally:
            attempt(system.unlink, f"{snapshot}.new")

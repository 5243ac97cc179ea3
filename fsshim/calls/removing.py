"""unlink and rmdir, and the mkdir that finds an interrupted move in its way."""

from __future__ import annotations

import errno
from typing import Callable

from .. import report
from ..errors import attempt, is_failed_call, repeating
from ..filesystem import deleting, hidden, kinds, mounts, probe
from ..publishing import records, recovery
from ..staging import attaching, entries, streams
from . import locking, opening


def unlink(target: str, native: Callable[[], None], is_tree: bool = False) -> None:
    """Handles that are open go on working on their copy, as they would on a deleted file."""
    if not (is_tree or opening.is_busy(target) or entries.folders_for(target) or records.touching(target)):
        try:
            native()
            return streams.follow(target, None)
        except OSError as error:
            if error.errno not in probe.UNSUPPORTED:
                raise
            native = repeating(error, native)
    exact = mounts.place(target).exact(follow=False)
    if not exact:
        return native()
    recovery.settle(exact)
    if streams.of(exact):
        attempt(attaching.take_over, exact)  # deleting must work even when scratch is full
    try:
        _with_copies(exact, native, is_tree)
    except OSError as error:
        if not deleting.may_be_open(exact, error):
            raise
        attaching.take_over(exact)
        attaching.take_over_readers(exact)
        _with_copies(exact, lambda: deleting.delete(exact, native), is_tree)


def _with_copies(target: str, native: Callable[[], None], is_tree: bool) -> None:
    with attaching.all_of(target, below=is_tree) as copies:
        try:
            native()
        except FileNotFoundError:
            if not any(ledger.base is None for _, ledger in copies):
                raise
        except OSError as error:
            if error.errno in probe.UNSUPPORTED and not mounts.is_folder(target) and probe.missing(target, "unlink"):
                advice = kinds.kind_of(mounts.mount_of(target)).advice or "have it mounted with the right to delete"
                report.explained(error, f"{mounts.label(target)} {report.lacking(['unlink'])}; {advice}")
            raise
        for copy, ledger in copies:
            attaching.retarget(copy, ledger, None)
    streams.follow(target, None)


def rmdir(folder: str, native: Callable[[], None]) -> None:
    try:
        native()
    except OSError as error:
        exact = mounts.place(folder).exact(follow=False) if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else None
        if not exact:
            raise
        locking.sweep()
        attempt(recovery.settle, exact, fresh=True, inside=True)
        try:
            hidden.remove_folder(exact)
        except OSError as second:
            raise (error if is_failed_call(second) else second) from None


def clear_interrupted_move(folder: str) -> bool:
    """Return whether `folder` was part of one, and so may be gone now."""
    return bool(attempt(recovery.settle, folder))

"""Publishing what dead processes left in scratch: for a person who asks, for their parent, and for the keeper."""

from __future__ import annotations

import errno
from typing import Iterator

from ..base import report, runtime, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname, join
from ..copies import entries, keeper, liveness, sweeping, trees
from ..copies.copy import Copy
from ..copies.entries import APPEND, Ledger
from ..copies.merging import Conflict
from ..filesystem import hidden, scratch
from ..publish import recovery
from ..publish.recovery import Outcome

_BUSY_SECONDS = 0.5


def recover(dry_run: bool = False) -> Iterator[Outcome]:
    for root in scratch.existing_roots():
        for copy in map(Copy, sorted(entries.all_folders(root), key=_turn)):
            outcome = _recover(copy, dry_run, _BUSY_SECONDS)
            if outcome:
                yield outcome
        if not dry_run:
            sweeping.sweep(root)


def finish_for_children() -> bool:
    """A pool ends its workers with SIGTERM. The keeper would publish their files, but not before the job's status."""
    succeeded = True
    for root in scratch.existing_roots():
        for copy in map(Copy, sorted(entries.all_folders(root), key=_turn)):
            ledger = copy.read()
            if ledger and liveness.own_name() in (copy.note(keeper.FAMILY) or ()) and not copy.live_writers(ledger):
                outcome = _recover(copy, False, None)
                if outcome and outcome.result not in (recovery.FINISHED, recovery.IN_PROGRESS):
                    report.alarm(f"{outcome.path}: {outcome.detail}")
                    succeeded &= outcome.result == recovery.LEFT
    return succeeded


def keep(post: str) -> None:
    """One round of the keeper."""
    for name in hidden.names_in(post):
        copy = Copy(join(dirname(dirname(post)), entries.FOLDER, name))
        try:
            _keep(copy, join(post, name))
        except Exception as error:  # the copy stays for its writer or for recovery, and the others get their turn
            attempt(copy.set_note, keeper.FAILURE, [errno.EIO, f"fsshim could not publish {copy.data}: {error!r}"])
            attempt(system.unlink, join(post, name))


def _keep(copy: Copy, listing: str) -> None:
    ledger = copy.read()
    if not ledger or ledger.name != entries.REPLICA:
        with ignoring(errno.EBUSY), copy.locked(seconds=0) as ledger:
            if not ledger or keeper.tend(copy, ledger):
                attempt(system.unlink, listing)
    elif not copy.is_open(ledger):  # for as long as it lives, its writer publishes it
        outcome = _recover(copy, False, None)
        if outcome and outcome.result == recovery.FAILED:
            copy.set_note(keeper.FAILURE, [errno.EIO, outcome.detail, outcome.path])
        attempt(system.unlink, listing)


def _recover(copy: Copy, dry_run: bool, seconds: float | None) -> Outcome | None:
    """It waits no longer than `seconds` for somebody's upload."""
    glimpse = copy.read()
    if glimpse and glimpse.name == entries.REPLICA:  # only SQLite can tell its commits from its unfinished work
        committed: Outcome | None = runtime.load("fsshim.sessions.sqlite.replicas").recover(copy, glimpse, dry_run)
        if committed:
            return committed
    with ignoring(errno.EBUSY), copy.locked(seconds) as ledger:
        if ledger:
            return _publish(copy, ledger, dry_run)
        is_unreadable = system.access(join(copy.folder, entries.LEDGER), system.F_OK)
        return Outcome(recovery.LEFT, copy.folder, "it is damaged or from a newer fsshim") if is_unreadable else None
    return Outcome(recovery.IN_PROGRESS, str(glimpse.target), "it is being published") if glimpse else None


def _publish(copy: Copy, ledger: Ledger, dry_run: bool) -> Outcome | None:
    target, local = str(ledger.target), copy.data if ledger.is_tree else copy.local(ledger)
    if not sweeping.is_abandoned(copy, ledger):
        return Outcome(recovery.IN_PROGRESS, target, "a live process has it open") if ledger.target else None
    outcome = None
    try:
        if not sweeping.has_data(copy, ledger):
            pass
        elif not sweeping.is_whole(copy, ledger):
            if not dry_run and not ledger.state:
                copy.publish_flushed(ledger)
            return Outcome(recovery.LEFT, target, f"its writer did not finish it; what it wrote is in {local}")
        else:
            outcome = Outcome(recovery.FINISHED, target, f"published from {local}")
            if not dry_run:
                ledger.state = None
                trees.publish(copy, ledger) if ledger.is_tree else copy.publish(ledger)
    except Conflict as conflict:
        outcome = Outcome(recovery.KEPT_BOTH, target, str(conflict.strerror))
    except OSError as error:
        if error.errno is None:
            raise
        return Outcome(recovery.FAILED, target, str(error) + f"; its data is kept in {local}" * ledger.is_tree)
    if not dry_run and (ledger.is_tree or not copy.is_open(ledger)):
        copy.remove(ledger)
    return outcome


def _turn(folder: str) -> float:
    """Of several versions the newest gets the name, and goes first. Rows follow, the oldest first."""
    ledger = Copy(folder).read()
    return sweeping.modified(folder) * (1 if ledger and ledger.access == APPEND else -1)

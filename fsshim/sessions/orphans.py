"""Publishing what other processes left in scratch: for a person who asks, for their parent, and for the keeper."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Iterator

from ..base import late, report, system
from ..base.errors import attempt, ignoring, is_failed_call
from ..base.pathnames import dirname, join
from ..copies import entries, keeper, liveness, sweeping
from ..copies.copy import Copy
from ..copies.ledger import Ledger
from ..copies.merging import Conflict
from ..copies.state import Action, Content, Event, Kind, Users, decide
from ..filesystem import hidden, mounts, scratch
from ..publish import recovery
from ..publish.recovery import Outcome

if TYPE_CHECKING:
    from .sqlite import replicas
else:
    replicas = late.Module("fsshim.sessions.sqlite.replicas")

_BUSY_SECONDS = 0.5


def recover(dry_run: bool = False) -> Iterator[Outcome]:
    for root in scratch.existing_roots():
        for copy in _in_turn(root):
            outcome = _recover(copy, Event.RECOVER, dry_run)
            if outcome:
                yield outcome
        if not dry_run:
            sweeping.sweep(root)


def finish_for_children() -> bool:
    """A pool ends its workers with SIGTERM. The keeper would publish their files, but not before the job's status.

    Descendants that are alive may die with this process, so what they have flushed is published too.
    """
    succeeded = True
    for root in scratch.existing_roots():
        for copy in _in_turn(root):
            ledger = copy.read()
            if not ledger or liveness.own_name() not in (copy.note(keeper.FAMILY) or ()):
                continue
            writers = copy.live_writers(ledger)
            if writers and liveness.own_token(copy.table) not in writers:
                succeeded &= _publish_for_the_living(copy)
            elif not writers and (outcome := _recover(copy, Event.EXIT)):
                if outcome.result not in (recovery.FINISHED, recovery.IN_PROGRESS):
                    report.alarm(f"{outcome.path}: {outcome.detail}")
                    succeeded &= outcome.result == recovery.LEFT
    return succeeded


def keep(queue: str, is_urgent: bool) -> None:
    """One round of the keeper."""
    for name in hidden.names_in(queue):
        copy = Copy(join(dirname(dirname(queue)), entries.FOLDER, name))
        try:
            is_done = _keep(copy, is_urgent)
        except Exception as error:  # the copy stays for its writer or for recovery, and the others get their turn
            is_done = True
            with ignoring():
                copy.note_failure(OSError(errno.EIO, f"fsshim could not publish {copy.data}: {error!r}"))
        if is_done:
            attempt(system.unlink, join(queue, name))


def _keep(copy: Copy, is_urgent: bool) -> bool:
    ledger = copy.read()
    if ledger and ledger.kind is Kind.DATABASE:  # for as long as it lives, its writer publishes it
        status = copy.status(ledger)
        if status.users is not Users.NONE or decide(status, Event.TICK) is Action.DEFER:
            return False
        outcome = _recover(copy, Event.EXIT)
        failure = copy.failure()
        return not (outcome and outcome.result == recovery.FAILED and failure and failure.may_pass())
    with ignoring(errno.EBUSY), copy.locked(seconds=0) as ledger:
        return not ledger or keeper.tick(copy, ledger, is_urgent)
    return False


def _publish_for_the_living(copy: Copy) -> bool:
    with ignoring(errno.EBUSY), copy.locked(_BUSY_SECONDS) as ledger:
        if ledger and ledger.kind is not Kind.DATABASE:
            keeper.tick(copy, ledger, is_urgent=True)
    failure = copy.failure()
    if failure:
        report.alarm(str(failure.error()))
    return not failure


def _recover(copy: Copy, event: Event, dry_run: bool = False) -> Outcome | None:
    """A person is not kept waiting for somebody's upload."""
    unlocked = copy.read()
    # Only SQLite can tell its commits from its unfinished work.
    if unlocked and unlocked.kind is Kind.DATABASE and late.load(replicas):
        committed = replicas.recover(copy, unlocked, dry_run)
        if committed:
            return committed
    with ignoring(errno.EBUSY), copy.locked(_BUSY_SECONDS if event is Event.RECOVER else None) as ledger:
        if ledger:
            return _settle(copy, ledger, Event.RECOVER if ledger.state or ledger.is_tree else event, dry_run)
        is_unreadable = system.access(join(copy.folder, entries.LEDGER), system.F_OK)
        return Outcome(recovery.LEFT, copy.folder, "it is damaged or from a newer fsshim") if is_unreadable else None
    return Outcome(recovery.IN_PROGRESS, str(unlocked.target), "it is being published") if unlocked else None


def _settle(copy: Copy, ledger: Ledger, event: Event, dry_run: bool) -> Outcome | None:
    target, local, status = str(ledger.target), copy.local(ledger), copy.status(ledger)
    if status.users is not Users.NONE or status.content is Content.CHANGING:
        return Outcome(recovery.IN_PROGRESS, target, "a live process has it open") if ledger.target else None
    try:
        if not dry_run:
            copy.settle(ledger, event)
    except Conflict as conflict:
        copy.remove(ledger)
        return Outcome(recovery.KEPT_BOTH, target, str(conflict.strerror))
    except OSError as error:
        if not is_failed_call(error):
            raise
        return Outcome(recovery.FAILED, target, str(error))
    if Content.TORN in (status.content, ledger.set_aside_as):
        return Outcome(recovery.LEFT, target, copy.why_torn(ledger))
    return None if status.content is Content.CLEAN else Outcome(recovery.FINISHED, target, f"published from {local}")


def _in_turn(root: str) -> list[Copy]:
    """Of several versions the newest gets the name, and goes first. Rows follow, the oldest first."""

    def turn(copy: Copy) -> float:
        ledger = copy.read()
        return sweeping.modified(copy.folder) * (1 if ledger and ledger.kind is Kind.LOG else -1)

    def is_served(copy: Copy) -> bool:
        """A mount that the site leaves alone would pass for a disk."""
        ledger = copy.read()
        return not ledger or not ledger.target or mounts.mount_of(ledger.target).served

    return sorted(filter(is_served, map(Copy, entries.all_folders(root))), key=turn)

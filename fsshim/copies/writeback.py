"""When this process publishes the copies that it writes: at a close, a sync, a child's start and its exit."""

from __future__ import annotations

import errno
from typing import Callable

from ..base import report, runtime, system
from ..base.errors import ignoring, is_failed_call
from ..filesystem import descriptors, mounts, probe
from .copy import CLEAN, WHOLE, Copy
from .entries import APPEND, UPDATE, Ledger
from .writing import (
    Watch,
    adopt_if_cleaned,
    await_keeper,
    closing,
    collect_failure,
    fail,
    failures,
    forget,
    locked_ledger,
    raise_failure,
    register_with_keeper,
    watches,
)

# A larger file that is mapped is not searched for changes each time that a child starts.
_LARGE_MAPPING = 64 << 20
# A log that is closed again within this time is in a loop.
_LOOP_SECONDS = 5.0


# target -> when a close last published it, beyond the time for that
_overspent_at: dict[str, float] = {}


def flushed(copy: Copy) -> None:
    """A writer has flushed its file object."""
    if runtime.process.exiting:
        return sync(copy)  # nothing later is sure to run
    found = watches.get(copy.folder)
    if found and found.ledger.access == UPDATE and found.user == system.geteuid():
        with _unless_interrupting(), locked_ledger(copy) as ledger:
            if ledger:
                copy.mark_whole(ledger)


def closed(copy: Copy, may_defer: bool = False) -> None:
    found = watches.get(copy.folder)
    if found and found.user != system.geteuid():
        return await_keeper(found)
    with _unless_interrupting(), locked_ledger(copy) as ledger:
        if ledger:
            if found:  # a forked child that closes what it inherited does not speak for the writer
                copy.mark_whole(ledger)
            # A log's copy stays for a while, so that a loop does not fetch it for every row.
            stays = may_defer and ledger.access == APPEND and not runtime.process.exiting
            stays = stays and found is not None and found.lifeline is None
            _publish_if_whole(copy, ledger, _add_rows if stays else _publish)
            if not stays and copy.retire(ledger):
                forget(copy)
            elif found:
                register_with_keeper(copy, ledger)
            raise_failure(found.target if found else ledger.target)


def sync(copy: Copy, rows_too: bool = True) -> None:
    """fsync, and the end of a lock: what was written so far must be on the mount."""
    adopt_if_cleaned(copy)
    found = watches.get(copy.folder)
    if found and found.user != system.geteuid():
        return None
    if found and found.flush and copy.has_flush_waiting():
        found.flush()
    with locked_ledger(copy) as ledger:
        if ledger:
            copy.mark_whole(ledger)
            is_ready = not copy.is_written_by_library() or (found is not None and copy.has_flush_waiting())
            if is_ready and (rows_too or ledger.access != APPEND):
                _publish(copy, ledger)
            raise_failure(found.target if found else ledger.target)


def publish_all() -> bool:
    """As at exit, but only what nobody is in the middle of. Return whether all of that reached its mount."""
    _each(lambda found, ledger: _publish_if_whole(found.copy, ledger))
    return report_failures()


def sync_all() -> None:
    """Before exec, when no exit hook will run."""
    for found in list(watches.values()):
        sync(found.copy)


def _publish(copy: Copy, ledger: Ledger) -> None:
    copy.publish(ledger)
    _note_published(copy, ledger)


def _publish_if_whole(copy: Copy, ledger: Ledger, publish: Callable[[Copy, Ledger], None] = _publish) -> bool:
    state = copy.state(ledger)
    if state == WHOLE:
        publish(copy, ledger)
    elif state == CLEAN:  # the keeper may have done it, after failing once
        _note_published(copy, ledger)
    return state == WHOLE


def _note_published(copy: Copy, ledger: Ledger) -> None:
    found = watches.get(copy.folder)
    if found:
        found.has_deferred = False
        if not ledger.state and getattr(failures.get(found.target), "errno", errno.ESTALE) != errno.ESTALE:
            del failures[found.target]  # it has been put right


def _add_rows(copy: Copy, ledger: Ledger) -> None:
    """A close publishes, unless it is one of a loop that has used up the time for that."""
    target, started = str(ledger.target), system.now()
    is_loop = ledger.publish_seconds or started < _overspent_at.get(target, 0) + _LOOP_SECONDS
    if runtime.can_afford_publishing() or not is_loop or not probe.missing(target, "append"):
        _publish(copy, ledger)
        runtime.count_publishing(started)
        if not runtime.can_afford_publishing():
            _overspent_at[target] = system.now()
        return
    watches[copy.folder].has_deferred = True
    remark = "cannot append, and a file is reopened too often to send it at each close; its rows arrive seconds late"
    report.fallback(mounts.label(target), "deferred closes", remark)


def _unless_interrupting() -> ignoring:
    """A finalizer or a signal handler may run in the middle of our own work on the copy. The keeper follows up."""
    return ignoring(errno.EDEADLK)


def _each(action: Callable[[Watch, Ledger], object]) -> None:
    """No caller is there to be told of a failure, so it waits for the next use of the file, or the exit."""
    for found in list(watches.values()):
        try:
            collect_failure(found)
            if found.user == system.geteuid():
                with _unless_interrupting(), locked_ledger(found.copy) as ledger:
                    if ledger:
                        action(found, ledger)
        except OSError as error:
            if not is_failed_call(error):
                raise
            fail(found.target, error)


def _before_child(found: Watch, ledger: Ledger) -> None:
    copy, started = found.copy, system.now()
    is_large = ledger.checksum is not None and system.stat(copy.local(ledger)).st_size > _LARGE_MAPPING
    is_cheap = found.has_deferred or not copy.is_written(ledger) or (runtime.can_afford_publishing() and not is_large)
    if is_cheap:
        _publish_if_whole(copy, ledger)
        runtime.count_publishing(started)


def before_child() -> None:
    _each(_before_child)


def _finish(found: Watch, ledger: Ledger) -> None:
    copy = found.copy
    copy.mark_whole(ledger)
    if not _publish_if_whole(copy, ledger):
        copy.publish_flushed(ledger)
    if copy.retire(ledger):
        forget(copy)
    else:  # a child may go on writing it, or a finalizer
        register_with_keeper(copy, ledger)


def publish_at_exit() -> None:
    _each(_finish)
    for found in [found for found in list(watches.values()) if found.user != system.geteuid()]:
        for descriptor in set(descriptors.own_on(found.copy.local(found.ledger))) - {found.lifeline}:
            closing(found.copy, descriptor)
            descriptors.disable([descriptor])
        await_keeper(found)


def report_failures() -> bool:
    for failure in failures.values():
        report.alarm(str(failure))
    return not failures

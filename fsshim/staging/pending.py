"""When this process publishes the copies that it writes: at a close, a sync, a child's start and its exit."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import posix
import sys
from typing import Callable, Iterator

from .. import report, runtime
from ..errors import attempt, ignoring, is_failed_call
from ..filesystem import descriptors, host, mounts, probe, scratch, versions
from ..pathnames import dirname
from . import keeping, pins
from .copies import CLEAN, WHOLE, Copy
from .entries import APPEND, LEDGER, UPDATE, Ledger

# A larger file that is mapped is not searched for changes each time that a child starts.
_LARGE_MAPPING = 64 << 20
_HANDOVER_SECONDS = 60.0
# A log that is closed again within this time is in a loop.
_LOOP_SECONDS = 5.0


class Watch:
    """This process's interest in a copy that it writes."""

    def __init__(self, copy: Copy, ledger: Ledger) -> None:
        self.copy, self.ledger = copy, ledger  # as it was last seen
        self.target = str(ledger.target)
        self.user = posix.geteuid()
        self.children = runtime.process.children_started
        self.post: str | None = None
        # Rows were left unpublished at the last close.
        self.has_deferred = False
        # Has a library flush its file, for a sync that finds a flush waiting.
        self.flush: Callable[[], object] | None = None
        # Keeps the data within reach once scratch no longer has it, or is closed to this process.
        self.lifeline: int | None = None


watches: dict[str, Watch] = {}
# target -> a failure that no caller has been told of
failures: dict[str, OSError] = {}
# target -> when a close last published it, beyond the time for that
_overspent_at: dict[str, float] = {}


def watch(copy: Copy, ledger: Ledger) -> Watch:
    """The caller holds the entry's lock, and is about to write."""
    found = watches.setdefault(copy.folder, Watch(copy, ledger))
    found.ledger = ledger
    copy.add_writer(ledger)
    _timer.start()
    return found


def entrust(copy: Copy, ledger: Ledger) -> None:
    """The copy may be whole and unpublished while the job runs on, so somebody must outlive the job."""
    found = watch(copy, ledger)
    found.post = found.post or keeping.entrust(copy, ledger)


def may_be_inherited(copy: Copy) -> bool:
    """Whether a parent or a child may share this process's descriptors on it."""
    found = watches.get(copy.folder)
    return not found or found.children != runtime.process.children_started


def fail(target: str, error: OSError) -> None:
    """No caller is there to be told. It is said now, and raised at the file's next use or reported at exit."""
    if target not in failures and (not runtime.process.exiting or sys.is_finalizing()):
        report.alarm(str(error))
    failures[target] = error


def raise_failure(target: str | None) -> None:
    if target in failures:
        raise failures.pop(str(target))


def concerns(target: str) -> bool:
    return target in failures or (bool(watches) and any(found.target == target for found in list(watches.values())))


def flushed(copy: Copy) -> None:
    """A writer has flushed its file object."""
    if runtime.process.exiting:
        return sync(copy)  # nothing later is sure to run
    found = watches.get(copy.folder)
    if found and found.ledger.access == UPDATE and found.user == posix.geteuid():
        with _unless_interrupting(), in_hand(copy) as ledger:
            if ledger:
                copy.mark_whole(ledger)


def closing(copy: Copy, descriptor: int) -> None:
    """Call it before a descriptor on the copy is closed, and `closed` afterwards."""
    found = watches.get(copy.folder)
    if found and found.lifeline is None and (found.user != posix.geteuid() or not posix.fstat(descriptor).st_nlink):
        found.lifeline = posix.open(f"/proc/self/fd/{descriptor}", os.O_PATH)


def closed(copy: Copy, may_defer: bool = False) -> None:
    found = watches.get(copy.folder)
    if found and found.user != posix.geteuid():
        return _await_keeper(found)
    with _unless_interrupting(), in_hand(copy) as ledger:
        if ledger:
            if found:  # a forked child that closes what it inherited does not speak for the writer
                copy.mark_whole(ledger)
            # A log's copy stays for a while, so that a loop does not fetch it for every row.
            stays = may_defer and ledger.access == APPEND and not runtime.process.exiting
            stays = stays and found is not None and found.lifeline is None
            _publish_if_whole(copy, ledger, _add_rows if stays else _publish)
            if not stays and copy.retire(ledger):
                _forget(copy)
            elif found:
                entrust(copy, ledger)
            raise_failure(found.target if found else ledger.target)


def sync(copy: Copy, rows_too: bool = True) -> None:
    """fsync, and the end of a lock: what was written so far must be on the mount."""
    found = watches.get(copy.folder)
    if found and found.user != posix.geteuid():
        return None
    if found and found.flush and copy.has_flush_waiting():
        found.flush()
    with in_hand(copy) as ledger:
        if ledger:
            copy.mark_whole(ledger)
            is_ready = not copy.is_written_by_library() or (found is not None and copy.has_flush_waiting())
            if is_ready and (rows_too or ledger.access != APPEND):
                _publish(copy, ledger)
            raise_failure(found.target if found else ledger.target)


def publish_all() -> bool:
    """As at exit, but only what nobody is in the middle of. Return whether all of that reached its mount."""
    _each(lambda found, ledger: _publish_if_whole(found.copy, ledger))
    return _report_at_exit()


def sync_all() -> None:
    """Before exec, when no exit hook will run."""
    for found in list(watches.values()):
        sync(found.copy)


def check_deferred(target: str) -> None:
    """Raise what has gone wrong with `target` behind the job's back."""
    for found in [found for found in list(watches.values()) if found.has_deferred and found.target == target]:
        _look_in_on(found)
    raise_failure(target)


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
    target, started = str(ledger.target), runtime.now()
    is_loop = ledger.publish_seconds or started < _overspent_at.get(target, 0) + _LOOP_SECONDS
    if runtime.can_afford_publishing() or not is_loop or not probe.missing(target, "append"):
        _publish(copy, ledger)
        runtime.count_publishing(started)
        if not runtime.can_afford_publishing():
            _overspent_at[target] = runtime.now()
        return
    watches[copy.folder].has_deferred = True
    remark = "cannot append, and a file is reopened too often to send it at each close; its rows arrive seconds late"
    report.fallback(mounts.label(target), "deferred closes", remark)


def _unless_interrupting() -> ignoring:
    """A finalizer or a signal handler may run in the middle of our own work on the copy. The keeper follows up."""
    return ignoring(errno.EDEADLK)


@contextlib.contextmanager
def in_hand(copy: Copy) -> Iterator[Ledger | None]:
    """Lock a copy, and put it back first if scratch was cleaned."""
    found = watches.get(copy.folder)
    if found and _was_cleaned(found):
        _restore(found)
    if not posix.access(copy.folder, os.F_OK):
        yield None
        return
    with copy.locked() as ledger:
        if found and ledger:
            found.ledger = ledger
            _take_failure(found)
        yield ledger


def _was_cleaned(found: Watch) -> bool:
    paths = found.copy.local(found.ledger), f"{found.copy.folder}/{LEDGER}"
    return not all(posix.access(path, os.F_OK) for path in paths)


def _restore(found: Watch, seconds: float | None = None) -> None:
    """What a descriptor still holds can still be published."""
    copy, local = found.copy, found.copy.local(found.ledger)
    if found.lifeline is None and not descriptors.own_on(local):
        return
    scratch.make_folders(dirname(copy.root))
    scratch.make_folder(copy.root)
    with copy.locked(seconds) as ledger:
        if watches.get(copy.folder) is not found:
            return
        if found.lifeline is None:
            found.lifeline = descriptors.hold_on_to(local)
        if found.lifeline is not None:
            copy.restore(ledger or found.ledger, found.lifeline)
            found.post = found.post and keeping.entrust(copy, ledger or found.ledger)


def _look_in_on(found: Watch) -> None:
    """It takes no lock, so the timer can call it whatever the job is doing."""
    local = found.copy.local(found.ledger)
    _take_failure(found)
    if found.user == posix.geteuid() and found.lifeline is None and not posix.access(local, os.F_OK):
        if not descriptors.own_on(local):
            _forget(found.copy)
            if found.has_deferred and found.ledger.base and versions.matches(found.target, found.ledger.base):
                fail(found.target, report.error(errno.ENOENT, f"its last rows were deleted with {local}", found.target))


def _take_failure(found: Watch) -> None:
    note = attempt(found.copy.note, keeping.FAILURE)
    if note:
        found.copy.set_note(keeping.FAILURE, None)
        fail(found.target, OSError(*note))


def _forget(copy: Copy) -> None:
    found = watches.pop(copy.folder, None)
    if found and found.lifeline is not None:
        posix.close(found.lifeline)


def _await_keeper(found: Watch) -> None:
    """The job has changed its user, so only the keeper can still reach the copy. It removes it once it is published."""
    if attempt(pins.has_user, f"/proc/self/fd/{found.lifeline}", pins.READS):
        return  # a duplicate or a child still has it, and so the copy will stay
    deadline = runtime.now() + _HANDOVER_SECONDS
    while found.lifeline is not None and posix.fstat(found.lifeline).st_nlink:
        if runtime.now() > deadline:
            where = f"it was opened as another user, and its data is still in {found.copy.local(found.ledger)}"
            raise report.error(errno.EACCES, where, found.target)
        runtime.sleep(0.05)
    _forget(found.copy)


def _tick() -> None:
    unmanned = {post for post in {found.post for found in list(watches.values())} if post and not keeping.man(post)}
    for found in list(watches.values()):
        with ignoring(errno.EBUSY):
            latest = attempt(found.copy.read)
            if latest and latest.published_at > found.ledger.published_at:
                found.ledger = latest
            if found.ledger.access != UPDATE and found.user == posix.geteuid() and _was_cleaned(found):
                if set(descriptors.own_on(found.copy.local(found.ledger))) - {found.lifeline}:
                    _restore(found, seconds=0)
            if found.post in unmanned:  # perhaps none can run, so this process is its own keeper
                with found.copy.locked(seconds=0) as ledger:
                    if ledger:
                        keeping.tend(found.copy, ledger)
        _look_in_on(found)


def _each(action: Callable[[Watch, Ledger], object]) -> None:
    """No caller is there to be told of a failure, so it waits for the next use of the file, or the exit."""
    for found in list(watches.values()):
        try:
            _look_in_on(found)
            if found.user == posix.geteuid():
                with _unless_interrupting(), in_hand(found.copy) as ledger:
                    if ledger:
                        action(found, ledger)
        except OSError as error:
            if not is_failed_call(error):
                raise
            fail(found.target, error)


def _before_child(found: Watch, ledger: Ledger) -> None:
    copy, started = found.copy, runtime.now()
    is_large = ledger.checksum is not None and posix.stat(copy.local(ledger)).st_size > _LARGE_MAPPING
    is_cheap = found.has_deferred or not copy.is_written(ledger) or (runtime.can_afford_publishing() and not is_large)
    if is_cheap:
        _publish_if_whole(copy, ledger)
        runtime.count_publishing(started)


def _finish(found: Watch, ledger: Ledger) -> None:
    copy = found.copy
    copy.mark_whole(ledger)
    if not _publish_if_whole(copy, ledger):
        copy.publish_flushed(ledger)
    if copy.retire(ledger):
        _forget(copy)
    else:  # a child may go on writing it, or a finalizer
        entrust(copy, ledger)


def _publish_at_exit() -> None:
    _each(_finish)
    for found in [found for found in list(watches.values()) if found.user != posix.geteuid()]:
        for descriptor in set(descriptors.own_on(found.copy.local(found.ledger))) - {found.lifeline}:
            closing(found.copy, descriptor)
            descriptors.disable([descriptor])
        _await_keeper(found)


def _report_at_exit() -> bool:
    for failure in failures.values():
        report.alarm(str(failure))
    return not failures


def _forget_parent() -> None:
    watches.clear()
    failures.clear()


_timer = runtime.Timer(1.0, _tick, lambda: watches)
runtime.before_children(functools.partial(_each, _before_child))
runtime.at_exit(runtime.START, host.abandon_own)
runtime.at_exit(runtime.PUBLISH, _publish_at_exit)
runtime.at_exit(runtime.REPORT, _report_at_exit)
runtime.at_fork(_forget_parent)

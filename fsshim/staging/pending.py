"""When this process's copies are published: at a close, on a timer, before a child starts and at exit."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import posix
import time
from typing import Callable, ContextManager

from .. import report, runtime
from ..errors import ignoring
from ..filesystem import descriptors, host, launching
from . import entries
from .copies import Conflict, Copy, Snapshot
from .entries import KEPT, TORN, UPDATE, Record

# Rows wait this long, and in proportion for a larger file, so that the traffic has a ceiling.
_ROW_SECONDS = 5.0
_SMALL_FILE = 4 << 20
# Publishing takes at most one part in this many of the running time.
_TIME_SHARE = 10


class Watch:
    """This process's interest in a copy."""

    def __init__(self, copy: Copy) -> None:
        self.copy = copy
        self.is_writer = False
        # Holds a library still while the timer publishes a flush that was put off.
        self.snapshot: Callable[[], ContextManager[object]] | None = None
        # For a library that cannot be held still: the copy's stamp at that flush.
        self.flushed: list[int] | None = None
        self.children_before = runtime.process.children_started
        # Descriptors that are not ours to close write it, so more can arrive after the exit hook.
        self.has_strangers = False


watches: dict[str, Watch] = {}
# target -> why its deferred publish failed
failures: dict[str, OSError] = {}


def watch(copy: Copy, record: Record, writing: bool) -> Watch:
    """The caller holds the entry's lock."""
    found = watches.setdefault(copy.folder, Watch(copy))
    if writing:
        found.is_writer = True
        if entries.own_token(copy.table) not in record.writers:
            record.writers.append(entries.own_token(copy.table))
            copy.save(record)
    _timer.start()
    return found


def raise_failure(target: str | None) -> None:
    if target in failures:
        raise failures.pop(str(target))


def is_due(copy: Copy, record: Record) -> bool:
    wait = (_TIME_SHARE - 1) * record.publish_seconds
    if record.access != UPDATE:
        wait = max(wait, _ROW_SECONDS * max(1, posix.stat(copy.local(record)).st_size / _SMALL_FILE))
    return not record.published_at or not 0 <= time.monotonic() - record.published_at < wait


def publish(copy: Copy, record: Record) -> None:
    """Publish for a caller who is there to be told. The caller holds the entry's lock."""
    try:
        copy.publish(record)
    except Conflict:
        raise
    except OSError as error:
        record = copy.read() or record
        record.published_at = time.monotonic()  # the timer tries again, but not at once
        if record.access == UPDATE and not copy.is_written(record):
            copy.set_aside(record, KEPT)
        with ignoring():
            copy.save(record)
        error.filename = error.filename or record.target
        where = f"{record.target} was not published; its data is kept in {Copy(copy.folder).local(record)}"
        report.explained(error, f"{where}, and `{report.command('recover')}` publishes it")
        raise
    if not record.state:
        failures.pop(str(record.target), None)


def closed(copy: Copy, may_defer: bool = False) -> None:
    """A writer has closed its handle."""
    try:
        with copy.locked() as record:
            if record is None:
                return
            # A forked child that closes what it inherited does not speak for the writer.
            is_writer = watch(copy, record, writing=False).is_writer
            if is_writer and record.access == UPDATE and not copy.is_written(record):
                record.writers.clear()  # it is whole now, even if we are killed while publishing it
                copy.save(record)
            deferred = may_defer and record.access == entries.APPEND and not runtime.process.exiting
            if copy.is_whole(record) or (is_writer and not copy.is_written_by_library()):
                if not deferred or is_due(copy, record):
                    publish(copy, record)
            if not deferred:
                retire(copy, record)
            raise_failure(record.target)
    except OSError as error:
        if error.errno != errno.EDEADLK:  # a finalizer ran in the middle of our own work; the timer follows up
            raise


def when_closed(descriptor: int, copy: Copy) -> None:
    """For a descriptor that may have no Handle to call `closed`."""
    descriptors.when_closed(descriptor, functools.partial(closed, copy, True))


def sync(copy: Copy, rows_too: bool = True) -> None:
    """fsync, and the end of a lock: what was written so far must be on the mount."""
    found = watches.get(copy.folder)
    if found and (found.snapshot or found.flushed):
        _tend(found, force=True)
    with copy.locked() as record:
        if record:
            raise_failure(record.target)
            if not copy.is_written_by_library() and (rows_too or record.access != entries.APPEND):
                publish(copy, record)


def retire(copy: Copy, record: Record) -> bool:
    """Drop a copy that nobody has open and that has nothing more to give. Return whether it is out of use."""
    with retiring(copy):
        if not record.state:
            if copy.is_open(record):
                copy.relax(record)
                return False
            if not copy.is_dirty(record):
                copy.remove(record)
            elif copy.is_whole(record):
                return False
            else:
                copy.set_aside(record, TORN)
                report.warn(f"a writer of {record.target} died; its unfinished copy is {copy.local(record)}")
    watches.pop(copy.folder, None)
    return True


def retiring(copy: Copy) -> ContextManager[None]:
    """Keeps a signal handler from opening a copy that has just been found unused."""
    return host.not_reentered(f"retiring {copy.folder}")


def _tend(watch: Watch, force: bool) -> None:
    copy = watch.copy
    snapshot = watch.snapshot
    record = copy.read()
    if snapshot and record and (force or is_due(copy, record)):
        # The library's lock comes first, as it does when the library calls us.
        with snapshot(), copy.locked() as record:
            if record and watch.snapshot:
                watch.snapshot = None
                _publish_unattended(copy, record)
        return
    with copy.locked() as record:
        if record is None:
            watches.pop(copy.folder, None)
            return
        written = copy.is_written(record)
        due = force or is_due(copy, record)
        if due and watch.flushed:
            stamp, watch.flushed = watch.flushed, None
            return _publish_as_flushed(Snapshot(copy.folder), record, stamp)
        is_closed = record.access != entries.APPEND and not written and record.target not in failures
        if (due or is_closed) and copy.is_whole(record) and copy.is_dirty(record, thorough=force or not written):
            _publish_unattended(copy, record)
        elif due or is_closed:  # until then, a log that is reopened finds its copy and its last publish
            retire(copy, record)


def _publish_as_flushed(snapshot: Snapshot, record: Record, stamp: list[int]) -> None:
    try:
        if stamp != record.synced and snapshot.take(record, stamp):
            _publish_unattended(snapshot, record)
    finally:
        with contextlib.suppress(FileNotFoundError):
            posix.unlink(snapshot.local(record))


def _publish_unattended(copy: Copy, record: Record) -> None:
    target = str(record.target)
    try:
        publish(copy, record)
    except OSError as error:
        failures[target] = error


def _tend_all(force: bool = False) -> None:
    for watch in list(watches.values()):
        try:
            _tend(watch, force)
        except OSError as error:
            report.debug(f"could not tend {watch.copy.folder}: {error}")


def _at_exit() -> bool:
    for watch in list(watches.values()):
        with watch.copy.locked() as record:
            try:
                if record:
                    _finish(watch, record)
            except OSError as error:  # the other files still get their turn
                failures.setdefault(str(record and record.target), error)
    for failure in failures.values():
        report.alarm(str(failure))
    return not failures


def _finish(watch: Watch, record: Record) -> None:
    copy = watch.copy
    if copy.is_whole(record) or (watch.is_writer and not copy.is_written_by_library()):
        _publish_unattended(copy, record)
        record = copy.read() or record
    token = entries.own_token(copy.table)
    if token in record.writers and not copy.is_written_by_library():
        record.writers.remove(token)
        copy.save(record)
    has_heirs = watch.has_strangers or runtime.process.children_started > watch.children_before
    if not retire(copy, record) and watch.is_writer and has_heirs and copy.is_written(record):
        _leave_a_finisher(copy)


def _leave_a_finisher(copy: Copy) -> None:
    """A child may outlive us with the copy as its stdout. Somebody has to publish what it writes."""
    home = os.path.abspath(__file__).rsplit(os.sep, 3)[0]
    program = f"import sys; sys.path.append({home!r}); import {__name__} as p; p.finish_for_others(sys.argv[1])"
    launching.start_python(["-c", program, copy.folder])


def finish_for_others(folder: str) -> None:
    if os.fork():
        posix._exit(0)
    os.setsid()
    os.closerange(3, 1 << 16)
    os.chdir("/")
    watch = watches[folder] = Watch(Copy(folder))
    record = watch.copy.read()
    while record and watch.copy.is_written(record):
        _tend(watch, force=False)
        runtime.sleep(0.1)
    _tend(watch, force=True)


def _before_exec() -> None:
    for watch in [watch for watch in list(watches.values()) if watch.is_writer]:
        sync(watch.copy)


def _forget_parent() -> None:
    watches.clear()
    failures.clear()


_timer = runtime.Timer(0.25, _tend_all, lambda: watches)
runtime.before_children(lambda: _tend_all(force=True))
runtime.at_exit(runtime.PUBLISH, _at_exit)
runtime.at_fork(_forget_parent)

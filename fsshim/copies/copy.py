"""The local copy of a file, which every open of it by this user shares: what is done to it.

inspecting.py reads its status, and state.py decides. The caller holds the entry's lock.
"""

from __future__ import annotations

import errno
import os
from typing import ContextManager

from .. import locks
from ..base import report, runtime, system
from ..base.errors import attempt, is_failed_call
from ..files import streams
from ..filesystem import host, versions
from ..publish import transfer
from . import entries, flushes, liveness, merging, merging_trees, origins, pins, standby
from .inspecting import DELETED, FAILURE, Inspector
from .ledger import APPEND, STREAM, UPDATE, Ledger
from .state import AMPLE, Action, Budget, Content, Event, Failure, Kind, Users, decide

# These follow a write closely, and nobody waits for the result, so a failure is tried again.
_UNATTENDED = (Event.TICK, Event.CHILD, Event.EXIT)
# The keeper has other copies to look after.
_KEEPERS_PATIENCE_SECONDS = 0.5


class Copy(Inspector):
    def is_current(self, ledger: Ledger, thorough: bool = False) -> bool:
        """Whether the mount still has what the copy started from."""
        if not thorough and standby.is_open(self, ledger):  # which hides the store's version
            return True
        standby.end(self, ledger)
        return merging.is_current(ledger, thorough)

    def note_failure(self, error: OSError | None) -> None:
        earlier = self.failure()
        tries = earlier.tries + 1 if earlier else 1
        failure = error and Failure(error.errno or errno.EIO, str(error.strerror), error.filename, tries)
        if failure or earlier:
            attempt(self.set_note, FAILURE, failure)

    def open(self, ledger: Ledger, flags: int) -> int:
        if flags & os.O_ACCMODE and (flags & os.O_TRUNC or not flags & os.O_APPEND):
            self.start_changing(ledger, STREAM)
        descriptor = system.open(self.local(ledger), flags & ~(os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW))
        try:
            pins.pin(descriptor, flags)
            streams.forget(descriptor)
            return descriptor
        except BaseException:
            system.close(descriptor)
            raise

    def library_pin(self, pin: host.HostLock) -> None:
        """For a library that writes the copy by name, with descriptors that we never see."""
        pin.acquire(f"writing {self.folder}", shared=True)

    # What its writers do

    def add_writer(self, ledger: Ledger) -> None:
        if liveness.own_token(self.table) not in ledger.writers:
            # Whoever died before now left nothing half done, or the copy would be out of use.
            alive = ledger.writers if ledger.access == UPDATE else self.live_writers(ledger)
            ledger.note_writers([*alive, liveness.own_token(self.table)])
            self.save(ledger)

    def start_changing(self, ledger: Ledger, access: str) -> None:
        order = (APPEND, STREAM, UPDATE)
        if order.index(access) > order.index(ledger.access):
            if access == UPDATE or standby.seconds_taken(self) is not None:
                self.publish(ledger)  # or a kill during the update would cost what was whole
            if ledger.access == APPEND and not self.is_dirty(ledger):
                ledger.note_synced(entries.backdate(self.local(ledger)))
            ledger.note_access(access)
            ledger.note_writers(self.live_writers(ledger))
            self.save(ledger)

    def note_mapping(self, ledger: Ledger) -> None:
        if not ledger.is_mapped:
            self.start_changing(ledger, STREAM)
            size = system.stat(self.local(ledger)).st_size
            ledger.note_mapping(None if self.is_dirty(ledger) else versions.checksum(self.local(ledger), size))
            self.save(ledger)

    def mark_whole(self, ledger: Ledger) -> None:
        """A writer has flushed or closed it. From now on it is, at any moment, what a disk would hold."""
        if ledger.access == UPDATE and not ledger.state and not self._is_written_by_library():
            ledger.note_access(STREAM)
            self.save(ledger)

    def retarget(self, ledger: Ledger, target: str | None) -> None:
        """The file has a new name, or none."""
        was_shared = entries.indexed_folder(str(ledger.target)) == self.folder
        self.unindex(ledger)
        ledger.retarget(target)
        self.save(ledger)
        self.note_failure(None)
        if not self.retire(ledger) and target:
            self.index(target) if was_shared else self.unshare(target)

    # Acting on a decision

    def settle(self, ledger: Ledger, event: Event, budget: Budget = AMPLE) -> Action:
        """Do what `event` calls for, and return what that was."""
        status = self.status(ledger)
        action = afterwards = decide(status, event, budget)
        if action in (Action.PUBLISH, Action.PUBLISH_FLUSH) and event is Event.TICK:
            if locks.is_lost_on_this_host(str(ledger.target)):  # the file is the next holder's now
                return Action.DEFER
            if not standby.ends_within(self, ledger, _KEEPERS_PATIENCE_SECONDS):  # its rows are safe meanwhile
                return Action.DEFER
        if action is Action.PUBLISH:
            if event is Event.RECOVER:
                ledger.take_back()
            self.publish(ledger, event=event)
            afterwards = decide(status._replace(content=Content.CLEAN, failure=None, seconds_waited=0.0), event, budget)
        elif action is Action.PUBLISH_FLUSH:
            self.publish_flushed(ledger)
        if afterwards is Action.REMOVE and (ledger.is_tree or (ledger.state and action is Action.REMOVE)):
            self.remove(ledger)
        elif afterwards in (Action.REMOVE, Action.SET_ASIDE):
            self.retire(ledger, quietly=event is Event.RECOVER)
        elif action is not Action.DEFER and event in (Event.CLOSE, Event.TICK, Event.EXIT):
            self._relax(ledger)
        return action

    def publish(self, ledger: Ledger, source: str | None = None, event: Event = Event.SYNC) -> None:
        """Bring the mount up to date from the copy, or from another whole version of it."""
        standby.end(self, ledger)
        if source or ledger.is_tree or self.is_dirty(ledger):
            try:
                self._send(ledger, source or self.local(ledger), event)
            except merging.Deleted:
                attempt(self.set_note, DELETED, True)
                self.set_aside(ledger, Content.TORN)  # it may have been moved, and this be the only copy
            except OSError as error:
                # A signal handler that finds the publish lock held leaves its rows for later.
                if is_failed_call(error) and not isinstance(error, merging.Conflict) and error.errno != errno.EDEADLK:
                    self._fail(self.read() or ledger, error, event)
                raise
        elif ledger.is_mapped:  # the search for changes counts as an attempt
            ledger.note_attempt()
            self.save(ledger)
        failure = self.failure()
        if failure and failure.errno != errno.ESTALE:  # nothing puts a conflict right
            self.note_failure(None)
        flushes.forget(self)

    def publish_flushed(self, ledger: Ledger) -> None:
        """Publish the flush that was put off, whatever the library has written since."""
        source = flushes.source(self, ledger) if ledger.target else None
        if source:
            self.publish(ledger, source)

    def retire(self, ledger: Ledger, quietly: bool = False) -> bool:
        """Drop a copy that nobody has open and that has nothing more to give. Return whether it is out of use."""
        with self.retiring():
            action = decide(self.status(ledger), Event.RELEASE)
            if action is Action.REMOVE:
                self.remove(ledger)
            elif action is Action.SET_ASIDE:
                self.publish_flushed(ledger)
                self.set_aside(ledger, Content.TORN)
                if not quietly:
                    report.warn(f"a writer of {ledger.target} died; its unfinished copy is {self.local(ledger)}")
            return action is not Action.NOTHING or bool(ledger.state)

    def keep_if_closed(self, ledger: Ledger) -> None:
        """After a failure. A log, or a file that is still being written, stays in use and is tried again."""
        if ledger.kind is not Kind.LOG and self.users(ledger) < Users.WRITERS:
            self.set_aside(ledger, Content.KEPT)

    def retiring(self) -> ContextManager[object]:
        """Keeps a signal handler from opening a copy that has just been found unused."""
        return host.exclusive(f"retiring {self.folder} in {runtime.process.id}", self.table)

    def _send(self, ledger: Ledger, source: str, event: Event) -> None:
        ledger.require_mounted()
        is_same = origins.is_same_store(str(ledger.target), self.note(entries.ORIGIN))
        if not (merging.is_recognised(ledger, source) if is_same is None else is_same):
            raise origins.another_store(ledger)
        if ledger.is_tree:
            return merging_trees.publish(self, ledger)
        users = self.users(ledger)
        is_orphan = users < Users.WRITERS and not self.live_writers(ledger)
        is_late = is_orphan and (event not in _UNATTENDED or self.failure() is not None)
        try:
            merging.publish(self, ledger, source, users is not Users.NONE, is_late)
        except transfer.Shrank as error:
            if error.filename != source:
                raise
            self._send(ledger, source, event)  # writers do not wait for the lock
        if is_orphan:
            report.record(report.PUBLISHED, str(ledger.target))

    def _fail(self, ledger: Ledger, error: OSError, event: Event) -> None:
        ledger.note_attempt()
        attempt(self.save, ledger)
        if event not in _UNATTENDED:
            self.keep_if_closed(ledger)
        error.filename = error.filename or ledger.target
        where = f"{ledger.target} was not published; its data is kept in {self.local(ledger)}"
        report.explained(error, f"{where}, and `{report.command('recover')}` publishes it")
        self.note_failure(error)

    def _relax(self, ledger: Ledger) -> None:
        """Once the mount has an update, a log that is still open goes back to being only appended to."""
        if ledger.kind in (Kind.FILE, Kind.UPDATE) and ledger.synced and not ledger.state:
            may_change = self._has_user(ledger, pins.APPENDS if ledger.is_mapped else pins.UPDATES)
            if not may_change and not self._is_written_by_library() and not self.is_dirty(ledger):
                ledger.note_unmapping()
                ledger.note_access(APPEND)
                self.save(ledger)

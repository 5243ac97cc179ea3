"""A process's use of a database through a replica: when it holds fsshim's lock, and when it publishes."""

from __future__ import annotations

import errno
import sqlite3
import threading
import weakref
from typing import TYPE_CHECKING, Any

from ... import locks
from ...base import late, report, runtime, settings, system
from ...base.errors import is_failed_call
from ...copies import writing
from ...copies.merging import Conflict
from ...copies.state import Action, Budget, Content, CopyStatus, Event, Kind, Users, decide
from ...filesystem import kinds, probe
from . import dbfile, replicas
from .sessions import HANDOVER_SECONDS, Session
from .turns import Turn

if TYPE_CHECKING:
    import ctypes
else:
    ctypes = late.Module("ctypes")

# Publishing holds up a statement that is writing, so commits wait this long for a gap between them.
_PATIENCE_SECONDS = 2.0
_LOOK_SECONDS = 1.0


class ReplicaSession(Session):
    """SQLite works on a replica. Readers need no lock; a writer holds it until its commits are on the mount."""

    def __init__(self, target: str) -> None:
        super().__init__(target)
        replicas.publish_orphans(target)
        self.replica = replicas.Replica(target)
        self._turn: Turn | None = None
        self._is_writing = False
        # The connections that are writing or in a transaction that wrote, and the calls that they are in.
        self._writers: weakref.WeakSet[sqlite3.Connection] = weakref.WeakSet()
        self._calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._unpublished_since: float | None = None
        self._attempted_at = self._yield_at = self._publish_seconds = self._look_at = 0.0

    def serves(self, target: str) -> bool:
        return self.replica.target == target and system.access(target, system.F_OK)

    def enter(self, connection: sqlite3.Connection, call: object, writes: bool, ends: bool) -> None:
        writing.raise_failure(self.target)
        if self._try_to_enter(connection, call, writes, ends):
            return
        seconds = max(dbfile.busy_timeout(connection), HANDOVER_SECONDS)
        # Having the turn is not enough while a reader here still needs the old version.
        for waited in system.attempts(seconds, longest_pause=0.02):
            with self.mutex:
                turn = self._own_turn()
            if waited >= seconds or not turn.take(seconds - waited):
                break
            if self._try_to_enter(connection, call, writes, ends):
                return
        raise dbfile.locked_error()

    def _try_to_enter(self, connection: sqlite3.Connection, call: object, writes: bool, ends: bool) -> bool:
        with self.mutex:
            if not (writes or ends or self._is_writing):
                replicas.publish_orphans(self.target)
                self.replica.refresh()
            if writes and not (self._is_writing or (self._own_turn().take(0) and self._start_writing())):
                return False
            if writes or connection in self._writers:
                self._calls[call] = id(connection)
                self._writers.add(connection)
            return True

    def leave(self, connection: sqlite3.Connection, call: object, ended: bool) -> None:
        with self.mutex:
            if self._calls.pop(call, None) and self._has_finished(connection, ended):
                self._note_commit(connection)
                self.settle()

    def close(self, user: Any) -> None:
        self._writers.discard(user)
        super().close(user)

    def settle(self, force: bool = False) -> None:
        if force or system.now() > self._look_at:
            self._notice_unseen_commits(HANDOVER_SECONDS * 5 * (force and not self.users))
        if self._is_writing and (force or (not self._is_in_statement() and self._decide() is Action.PUBLISH)):
            started = system.now()
            try:
                may_stop = not self._writers and not self.replica.is_busy()  # a finalizer may still be closing one
                if (may_stop or force or self._unpublished_since) and self._publish() and may_stop:
                    self._is_writing = False
                    self.replica.stop_writing()
                    self._own_turn().end()
            finally:
                runtime.count_publishing(started)
        if not self._is_writing and self._turn:
            self._turn.end()
        if not self.users and not self._is_writing and (force or not self.replica.has_news()):
            is_left = self.replica.has_news()
            self._end(keep=is_left)
            if is_left:
                raise self._left_behind()

    def close_at_exit(self) -> None:
        if threading.active_count() == 1:  # else one of them may be in use
            for connection in self.connections():
                try:
                    sqlite3.Connection.close(connection)
                except sqlite3.ProgrammingError:  # it belongs to a thread that has ended
                    continue
                self.users.discard(connection)
                self._writers.discard(connection)
        self.settle(force=True)
        if self._unpublished_since:
            raise self._left_behind()

    def after_fork_in_child(self) -> None:
        self.forget()
        if self.connections() and late.load(ctypes):
            # Never finalized: a child that closed one would take itself for the last user, and delete the WAL.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.connections()))

    def connections(self) -> list[sqlite3.Connection]:
        return [user for user in list(self.users) if isinstance(user, sqlite3.Connection)]

    def _has_finished(self, connection: sqlite3.Connection, ended: bool = False) -> bool:
        return id(connection) not in self._calls.values() and (ended or not dbfile.in_transaction(connection))

    def _note_commit(self, connection: sqlite3.Connection) -> None:
        self._unpublished_since = self._unpublished_since or system.now()
        self.replica.note_commit()
        self._writers.discard(connection)

    def _notice_unseen_commits(self, seconds: float) -> None:
        """A cursor made by hand, another connection's backup and setting `isolation_level` all pass us by."""
        self._look_at = system.now() + _LOOK_SECONDS
        for writer in filter(self._has_finished, list(self._writers)):
            self._note_commit(writer)
        if not self._is_writing and self.replica.has_news() and self._own_turn().take(seconds):
            if self._start_writing():
                self._unpublished_since = system.now()

    def _is_in_statement(self) -> bool:
        return bool(self._calls) and system.now() < (self._unpublished_since or system.now()) + _PATIENCE_SECONDS

    def _decide(self) -> Action:
        """The status is made up from memory, since reading the ledger would slow every commit."""
        waited = system.now() - self._attempted_at
        status = CopyStatus(
            Kind.DATABASE, Content.WHOLE, Users.LIBRARY, publish_seconds=self._publish_seconds, seconds_waited=waited
        )
        is_awaited = not self._writers and system.now() >= self._yield_at and self._own_turn().is_wanted()
        return decide(status, Event.FLUSH, Budget(is_spent=not runtime.can_afford_publishing(), is_urgent=is_awaited))

    def _own_turn(self) -> Turn:
        """The lock is on the name, so it follows a rename."""
        target = self.target if self._is_writing else self.replica.target or self.target
        if not self._turn or self._turn.target != target:
            self._turn.end() if self._turn else None
            plan = locks.plan(target, locks.FCNTL)
            if not plan.backend and settings.current().locks == "auto":
                if probe.scope(target, locks.FCNTL) == kinds.CLUSTER:  # a replica is out of those locks' reach
                    plan = plan._replace(own=True, backend=locks.choice.FILES)
            self.target, self._turn = target, Turn(target, plan)
        return self._turn

    def _start_writing(self) -> bool:
        if not self._is_writing and self._own_turn().is_held():
            started = system.now()
            replicas.publish_orphans(self.target, is_locked=True)
            self._is_writing = self.replica.start_writing()
            runtime.count_publishing(started)
            # A handover costs two copies, so a turn lasts at least as long, within limits.
            self._yield_at = system.now() + min(2 * self._publish_seconds, 0.5)
            if not self._is_writing:
                self._own_turn().end()
        return self._is_writing

    def _publish(self) -> bool:
        started = system.now()
        try:
            if not self.replica.publish():
                return False
            self._unpublished_since = None
            return True
        except OSError as error:
            if isinstance(error, Conflict):
                self._unpublished_since = None  # they are in the file that the error names
            if is_failed_call(error) and not self.users:
                self._end(keep=not isinstance(error, Conflict))
            raise
        finally:
            self._publish_seconds = system.now() - started
            self._attempted_at = system.now()

    def _end(self, keep: bool) -> None:
        self.replica.close(keep)
        self._is_writing, self._unpublished_since = False, None
        self._turn.end() if self._turn else None
        self.forget()

    def _left_behind(self) -> OSError:
        return report.error(errno.EBUSY, f"its last commits are only in {self.replica.path}", self.target)

"""One process's use of one database: when it holds fsshim's lock, and when it publishes."""

from __future__ import annotations

import errno
import functools
import sqlite3
import sys
import threading
import weakref
from typing import Any, Callable, TypeVar

from ... import locks
from ...base import report, runtime, settings, system
from ...base.errors import ignoring, is_failed_call
from ...copies import writing
from ...copies.merging import Conflict
from ...filesystem import descriptors, host, kinds, probe
from .. import unattended
from . import dbfile, replicas
from .turns import Turn, TurnOfHost

# The holder may have committed already, so that on a disk nobody would wait. It gets this long to publish.
HANDOVER_SECONDS = 1.0
# Publishing holds up a statement that is writing, so commits wait this long for a gap between them.
_PATIENCE_SECONDS = 2.0
_LOOK_SECONDS = 1.0


class Session:
    """`mutex` is held for all work, but not while waiting for another process."""

    def __init__(self, target: str) -> None:
        self.target, self.process = target, runtime.process.id
        # Connections, and whatever stands for one that is being made.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.mutex = system.new_rlock()

    def serves(self, target: str) -> bool:
        return self.target == target

    def enter(self, connection: sqlite3.Connection, call: object, writes: bool, ends: bool) -> None:
        """A call into SQLite begins. `ends` marks a commit or a rollback."""

    def leave(self, connection: sqlite3.Connection, call: object, ended: bool) -> None:
        """It has returned."""

    def before_close(self) -> None:
        """SQLite may be about to roll a transaction back."""

    def close(self, user: object) -> None:
        with self.mutex:
            self.users.discard(user)
            if self in _sessions:
                self.tend(force=True)
        writing.raise_failure(self.target)

    def tend(self, force: bool = False) -> None:
        """Publish and unlock what is due, and end the session after its last connection."""
        raise NotImplementedError

    def finish(self) -> None:
        """The process is about to exit."""
        self.before_close()


class HostSession(Session):
    """SQLite works on the mount, and its own locks keep this host's processes apart. fsshim keeps other hosts out."""

    def __init__(self, target: str, plan: locks.Plan) -> None:
        super().__init__(target)
        self.turn = TurnOfHost(target, plan)

    def enter(self, connection: sqlite3.Connection, call: object, writes: bool, ends: bool) -> None:
        self._confirm()

    def before_close(self) -> None:
        with ignoring():
            self._confirm()

    def tend(self, force: bool = False) -> None:
        self.before_close()  # a connection that is dropped closes unseen
        if not self.users:
            self.turn.end()
            _sessions.discard(self)

    def _confirm(self) -> None:
        try:
            self.turn.confirm()
        except OSError as error:
            # A rollback would put our old pages over what the next holder has committed.
            for suffix in ("", "-journal", "-wal") if is_failed_call(error) else ():
                descriptors.disable(descriptors.own_on_file(self.target + suffix))
            raise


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
        self._publish_at = self._yield_at = self._publish_seconds = self._look_at = 0.0

    def serves(self, target: str) -> bool:
        return self.replica.target == target and system.access(target, system.F_OK)

    def enter(self, connection: sqlite3.Connection, call: object, writes: bool, ends: bool) -> None:
        writing.raise_failure(self.target)
        deadline = None
        while True:
            with self.mutex:
                if not (writes or ends or self._is_writing):
                    replicas.publish_orphans(self.target)
                    self.replica.refresh()
                if not writes or self._is_writing or (self._own_turn().take(0) and self._start_writing()):
                    if writes or connection in self._writers:
                        self._calls[call] = id(connection)
                        self._writers.add(connection)
                    return
                turn = self._own_turn()
            if deadline is None:
                deadline = system.now() + max(dbfile.busy_timeout(connection), HANDOVER_SECONDS)
            else:
                system.sleep(0.02)  # a reader here still needs the old version
            if system.now() > deadline or not turn.take(deadline - system.now()):
                raise dbfile.locked_error()

    def leave(self, connection: sqlite3.Connection, call: object, ended: bool) -> None:
        with self.mutex:
            if self._calls.pop(call, None) and self._has_finished(connection, ended):
                self._note_commit(connection)
                self.tend()

    def close(self, user: Any) -> None:
        self._writers.discard(user)
        super().close(user)

    def tend(self, force: bool = False) -> None:
        if force or system.now() > self._look_at:
            self._notice_unseen_commits(HANDOVER_SECONDS * 5 * (force and not self.users))
        if self._is_writing and (force or self._is_due()):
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

    def finish(self) -> None:
        if threading.active_count() == 1:  # else one of them may be in use
            for connection in self.connections():
                try:
                    sqlite3.Connection.close(connection)
                except sqlite3.ProgrammingError:  # it belongs to a thread that has ended
                    continue
                self.users.discard(connection)
                self._writers.discard(connection)
        self.tend(force=True)
        if self._unpublished_since:
            raise self._left_behind()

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

    def _is_due(self) -> bool:
        now = system.now()
        if self._calls and now < (self._unpublished_since or now) + _PATIENCE_SECONDS:
            return False
        if runtime.can_afford_publishing() or now >= self._publish_at:
            return True
        return not self._writers and now >= self._yield_at and self._own_turn().is_wanted()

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
            self._publish_at = system.now() + runtime.pause_after(self._publish_seconds)

    def _end(self, keep: bool) -> None:
        self.replica.close(keep)
        self._is_writing, self._unpublished_since = False, None
        self._turn.end() if self._turn else None
        _sessions.discard(self)

    def _left_behind(self) -> OSError:
        return report.error(errno.EBUSY, f"its last commits are only in {self.replica.path}", self.target)


Kind = TypeVar("Kind", bound=Session)


def join(kind: type[Kind], target: str, user: object, *arguments: Any) -> Kind:
    """The session for a real path. It lasts until `user` is closed or dropped."""
    with host.exclusive(f"joining {target} in process {runtime.process.id}"):
        for session in list(_sessions):
            if isinstance(session, kind) and session.serves(target):
                with session.mutex:
                    if session in _sessions:
                        session.users.add(user)
                        return session
        session = kind(target, *arguments)
        session.users.add(user)
        _sessions.add(session)
    _timer.start()
    return session


def exists(target: str) -> bool:
    return any(session.serves(target) for session in list(_sessions))


def _for_each(action: Callable[[Session], None], wait: bool = True) -> None:
    def work(session: Session) -> None:
        try:
            if session in _sessions:
                action(session)
        except sqlite3.Error as error:
            raise report.error(errno.EIO, f"not published: {error}", session.target) from error

    for session in list(_sessions):
        unattended.run(session.mutex, session.target, functools.partial(work, session), wait)


def _tick() -> None:
    """The collector may free an object of h5py's here, and would wait for h5py's lock with a session's in hand."""
    h5pys_lock = getattr(sys.modules.get("h5py._objects"), "phil", None) or system.new_lock()
    unattended.run(h5pys_lock, "", lambda: _for_each(lambda session: session.tend(), wait=False))


def before_child() -> None:
    _for_each(lambda session: session.tend(force=True))


def close_all() -> None:
    _for_each(lambda session: session.finish())


def after_fork_in_child() -> None:
    inherited = [each for session in _sessions if isinstance(session, ReplicaSession) for each in session.connections()]
    _sessions.clear()
    if inherited:
        # Never finalized: a child that closed one would take itself for the last user, and delete the WAL.
        ctypes = runtime.load("ctypes")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


_sessions: set[Session] = set()
_timer = runtime.Timer(0.05, _tick, lambda: _sessions)

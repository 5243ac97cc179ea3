"""One process's use of one database: when it holds fsshim's lock, and when it publishes."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import threading
import time
import weakref
from typing import Any, Callable, Iterator, TypeVar

from ... import locks, report, runtime
from ...errors import ignoring
from ...filesystem import descriptors, host
from ...staging import pending
from ...staging.syncing import Conflict
from . import files, replicas
from .queueing import Turn, TurnOfHost

# Publishing takes at most one part in this many of the running time, averaged over the last few seconds.
_TIME_SHARE = 10
_AVERAGED_SECONDS = 10.0
# Publishing holds up a statement that is writing, so commits wait this long for a gap between them.
_PATIENCE_SECONDS = 2.0
_LOOK_SECONDS = 1.0


class Session:
    """Everything here is done with `mutex` held."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.connections: weakref.WeakSet[sqlite3.Connection] = weakref.WeakSet()
        self.mutex = threading.Condition()
        self.process = os.getpid()

    def serves(self, target: str) -> bool:
        return self.target == target

    def enter(self, connection: sqlite3.Connection, writes: bool, ends: bool) -> None:
        """A call into SQLite begins. `ends` marks a commit or a rollback."""

    def leave(self, connection: sqlite3.Connection, ended: bool) -> None:
        """It has returned."""

    def before_close(self) -> None:
        """SQLite may be about to roll a transaction back."""

    def close(self, connection: sqlite3.Connection) -> None:
        self.connections.discard(connection)
        if self in _sessions:
            self.tend(force=True)
        pending.raise_failure(self.target)

    def tend(self, force: bool = False) -> None:
        """Publish and unlock what is due, and end the session after its last connection."""
        raise NotImplementedError

    def finish(self) -> None:
        """The process is about to exit."""


class HostSession(Session):
    """SQLite works on the mount, and its own locks keep this host's processes apart. fsshim keeps other hosts out."""

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self._turn = TurnOfHost(target, self.mutex)

    def lock(self, plan: locks.Plan, timeout: Callable[[], float]) -> None:
        self._turn.plan = plan
        if not self._turn.take(timeout):
            raise files.locked_error()

    def enter(self, connection: sqlite3.Connection, writes: bool, ends: bool) -> None:
        self._confirm()

    def _confirm(self) -> None:
        try:
            self._turn.confirm()
        except OSError:
            # A rollback would put our old pages over what the next holder has committed.
            for suffix in ("", "-journal", "-wal"):
                descriptors.disable(descriptors.own_on_file(self.target + suffix))
            raise

    def before_close(self) -> None:
        with ignoring():
            self._confirm()

    def finish(self) -> None:
        self.before_close()

    def tend(self, force: bool = False) -> None:
        self.before_close()  # a connection that is dropped closes unseen
        if not self.connections and not self._turn.is_awaited:
            self._turn.end()
            _sessions.discard(self)


class ReplicaSession(Session):
    """SQLite works on a replica. Readers need no lock; a writer holds it until its commits are on the mount."""

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self._turn = Turn(target, self.mutex)
        replicas.publish_orphans(target)
        self.replica = replicas.Replica(target)
        self._active: list[int] = []  # an entry for each call that a writer is in
        self._is_writing = False
        self._writers: weakref.WeakSet[sqlite3.Connection] = weakref.WeakSet()
        self._unpublished_since: float | None = None
        self._publish_at = self._yield_at = self._publish_seconds = self._look_at = 0.0

    def serves(self, target: str) -> bool:
        return self.replica.target == target and os.path.lexists(target)

    def enter(self, connection: sqlite3.Connection, writes: bool, ends: bool) -> None:
        pending.raise_failure(self.target)
        if writes:
            self._start_writing(connection)
            self._writers.add(connection)
        elif not (ends or self._is_writing):
            replicas.publish_orphans(self.target)
            self.replica.refresh()
        if connection in self._writers:
            self._active.append(id(connection))

    def leave(self, connection: sqlite3.Connection, ended: bool) -> None:
        if id(connection) in self._active:
            self._active.remove(id(connection))
            if id(connection) not in self._active and (ended or not _in_transaction(connection)):
                self._writers.discard(connection)
                self.replica.note_commit()
                self._unpublished_since = self._unpublished_since or time.monotonic()
                self.tend(force=runtime.process.exiting)

    def close(self, connection: sqlite3.Connection) -> None:
        self._writers.discard(connection)
        super().close(connection)

    def tend(self, force: bool = False) -> None:
        if not self.connections and not self._turn.is_awaited:
            if force or not self._is_writing or not self.replica.is_busy():  # a finalizer may still be closing one
                self._close()
            return
        if force or time.monotonic() > self._look_at:
            self._notice_unseen_commits()
        if self._is_writing and (force or self._is_due()):
            may_stop = not self._writers and not self.replica.is_busy()
            if (may_stop or self._unpublished_since) and self._publish() and may_stop:
                self.replica.stop_writing()
                self._is_writing = False
        if not self._is_writing and not self._turn.is_awaited:
            self._turn.end()

    def finish(self) -> None:
        if threading.active_count() == 1:  # else one of them may be in use
            for connection in list(self.connections):
                with contextlib.suppress(sqlite3.ProgrammingError):  # it belongs to a thread that has ended
                    sqlite3.Connection.close(connection)
                    self.connections.discard(connection)
        self.tend(force=True)
        if self._unpublished_since:
            raise self._left_behind()

    def _notice_unseen_commits(self) -> None:
        """A cursor made by hand, another connection's backup and setting `isolation_level` all pass us by."""
        self._look_at = time.monotonic() + _LOOK_SECONDS
        for writer in [writer for writer in self._writers if id(writer) not in self._active]:
            if not _in_transaction(writer):
                self._writers.discard(writer)
                self._unpublished_since = self._unpublished_since or time.monotonic()
        if not self._is_writing and not self._turn.is_awaited and self.replica.has_news():
            if self._turn.take(lambda: 0.0) and not self._is_writing and self.replica.start_writing():
                self._is_writing, self._unpublished_since = True, time.monotonic()

    def _is_due(self) -> bool:
        now = time.monotonic()
        if self._active and now < (self._unpublished_since or now) + _PATIENCE_SECONDS:
            return False
        return now >= self._publish_at or (not self._writers and now >= self._yield_at and self._turn.is_wanted())

    def _start_writing(self, connection: sqlite3.Connection) -> None:
        started = time.monotonic()

        def time_left() -> float:
            return started + _busy_timeout(connection) - time.monotonic()

        while not self._is_writing:
            target = self.replica.target or self.target
            if target != self.target:
                self._turn.end()
                self.target, self._turn = target, Turn(target, self.mutex)
            if not self._turn.take(time_left):
                raise files.locked_error()
            if not self._is_writing:  # another thread may have got here during the wait
                replicas.publish_orphans(target, is_locked=True)
                self._is_writing = self.replica.start_writing()
                # A handover costs two copies, so a turn lasts at least as long, within limits.
                self._yield_at = time.monotonic() + min(2 * self._publish_seconds, 0.5)
            if not self._is_writing:
                self._turn.end()
                if time_left() <= 0:
                    raise files.locked_error()
                self.mutex.wait(0.02)  # for a reader to finish

    def _publish(self) -> bool:
        started = time.monotonic()
        try:
            if self.replica.publish():
                self._unpublished_since = None
                return True
            return False
        except Conflict:
            self._unpublished_since = None  # they are in the file that the error names
            raise
        finally:
            spent = self._publish_seconds = time.monotonic() - started
            self._publish_at = max(self._publish_at, started - _AVERAGED_SECONDS) + _TIME_SHARE * spent

    def _close(self) -> None:
        _sessions.discard(self)
        try:
            if self._is_writing or self.replica.has_news():
                self._unpublished_since = time.monotonic()
                if not self._turn.take(lambda: 5.0) or not self._publish():
                    raise self._left_behind()
        finally:
            try:
                self.replica.close(keep=bool(self._unpublished_since))
            finally:
                self._turn.end()

    def _left_behind(self) -> OSError:
        return report.error(errno.EBUSY, f"its last commits are only in {self.replica.path}", self.target)


Kind = TypeVar("Kind", bound=Session)


@contextlib.contextmanager
def joined(kind: type[Kind], target: str) -> Iterator[Kind]:
    """The session for a real path, which stays open through the block."""
    with contextlib.ExitStack() as stack:
        with host.exclusive(f"joining {target} in process {os.getpid()}"):
            for session in list(_sessions):
                if isinstance(session, kind) and session.serves(target):
                    stack.enter_context(session.mutex)
                    if session in _sessions:
                        break
            else:
                session = kind(target)
                stack.enter_context(session.mutex)
                _sessions.add(session)
        _timer.start()
        yield session


def exists(target: str) -> bool:
    return any(session.serves(target) for session in list(_sessions))


def _busy_timeout(connection: sqlite3.Connection) -> float:
    return int(sqlite3.Cursor(connection).execute("PRAGMA busy_timeout").fetchall()[0][0]) / 1000


def _in_transaction(connection: sqlite3.Connection) -> bool:
    try:
        return connection.in_transaction
    except sqlite3.ProgrammingError:  # it is closed
        return False


def _for_each(action: Callable[[Session], None], wait: bool = True) -> None:
    """Nobody is there to be told of a failure, so it waits for the next call or the exit."""
    for session in list(_sessions):
        if session.mutex.acquire(blocking=wait):
            try:
                if session in _sessions:
                    action(session)
            except OSError as error:
                pending.failures[session.target] = error
            except sqlite3.Error as error:
                pending.failures[session.target] = report.error(errno.EIO, f"not published: {error}", session.target)
            finally:
                session.mutex.release()


def _forget_parent() -> None:
    inherited: list[Any] = [c for s in _sessions if isinstance(s, ReplicaSession) for c in s.connections]
    _sessions.clear()
    if inherited:
        import ctypes

        # Never finalized: a child that closed one would take itself for the last user, and delete the WAL.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


_sessions: set[Session] = set()
_timer = runtime.Timer(0.05, lambda: _for_each(lambda session: session.tend(), wait=False), lambda: _sessions)
runtime.before_children(lambda: _for_each(lambda session: session.tend(force=True)))
runtime.at_exit(runtime.CLOSE, lambda: _for_each(lambda session: session.finish()))
runtime.at_fork(_forget_parent)

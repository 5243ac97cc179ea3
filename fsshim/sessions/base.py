"""What every library's open file has in common: one list, one timer, and the steps of exit and fork."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from ..base import runtime, system
from . import unattended


class Session:
    """A library's use of a file in this process. `mutex` is held for all work on it.

    It stays listed until it is published and unlocked, so a later close, tick or exit finishes interrupted work.
    """

    # How often `tick` is wanted.
    tick_seconds = system.FOREVER

    def __init__(self, target: str, mutex: Any = None) -> None:
        self.target, self.mutex, self._process = target, mutex or system.new_rlock(), runtime.process.id
        self._tick_at = 0.0

    def begin(self) -> None:
        _sessions[self] = None

    def start_ticking(self) -> None:
        _timer.seconds = min(_timer.seconds, self.tick_seconds)
        _timer.start()

    def is_listed(self) -> bool:
        return self in _sessions

    def forget(self) -> None:
        _sessions.pop(self, None)

    def is_inherited(self) -> bool:
        return self._process != runtime.process.id

    def run_unattended(self, work: Callable[[], object], wait: bool = False) -> None:
        unattended.run(self.mutex, self.target, lambda: self.is_listed() and work(), wait)

    # No caller waits for the rest.

    def tick(self) -> None:
        """On the timer's thread, so it must not wait for the job."""

    def before_child(self) -> None:
        """Another program is about to start, and will see only the mount."""

    def flush_at_exit(self) -> None:
        """Do what the library would at the interpreter's end. os._exit skips this."""

    def finish(self) -> None:
        """The process is about to exit."""

    def after_fork_in_child(self) -> None:
        self.forget()


Chosen = TypeVar("Chosen", bound=Session)


def listed(kind: type[Chosen]) -> list[Chosen]:
    return [session for session in list(_sessions) if isinstance(session, kind)]


def hold_across_forks(mutex: Any) -> None:
    """For a mutex that a child goes on using. It must not find it held by a thread that was publishing."""
    _fork_holders[mutex] = None


def _tick() -> None:
    for session in listed(Session):
        if system.now() >= session._tick_at:
            session._tick_at = system.now() + session.tick_seconds
            session.tick()


def _is_tick_wanted() -> bool:
    return any(session.tick_seconds < system.FOREVER for session in listed(Session))


def before_child() -> None:
    for session in listed(Session):
        session.before_child()


def flush_all() -> None:
    for session in listed(Session):
        session.flush_at_exit()


def finish_all() -> None:
    for session in listed(Session):
        session.finish()


def before_fork() -> None:
    for mutex in list(_fork_holders):
        if unattended.await_mutex(mutex):
            _fork_holders[mutex] = system.thread_id()


def after_fork_in_parent() -> None:
    for mutex, holder in list(_fork_holders.items()):
        if holder == system.thread_id():
            _fork_holders[mutex] = None
            mutex.release()


def after_fork_in_child() -> None:
    after_fork_in_parent()
    for session in listed(Session):
        session.after_fork_in_child()


_sessions: dict[Session, None] = {}
# mutex -> the thread that holds it while it forks
_fork_holders: dict[Any, int | None] = {}
_timer = runtime.Timer(1.0, _tick, _is_tick_wanted)

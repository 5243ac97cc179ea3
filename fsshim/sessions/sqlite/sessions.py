"""One process's use of one database, and the kind that leaves it on the mount."""

from __future__ import annotations

import errno
import sqlite3
import sys
import weakref
from typing import Any, Callable, TypeVar

from ... import locks
from ...base import report, runtime, system
from ...base.errors import ignoring, is_failed_call
from ...copies import writing
from ...filesystem import descriptors, host
from .. import base, unattended
from .turns import TurnOfHost

# The holder may have committed already, so that on a disk nobody would wait. It gets this long to publish.
HANDOVER_SECONDS = 1.0


class Session(base.Session):
    """`mutex` is not held while waiting for another process."""

    tick_seconds = 0.05

    def __init__(self, target: str) -> None:
        super().__init__(target)
        # Connections, and whatever stands for one that is being made.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()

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
            if self.is_listed():
                self.settle(force=True)
        writing.raise_failure(self.target)

    def settle(self, force: bool = False) -> None:
        """Publish and unlock what is due, and end the session after its last connection."""
        raise NotImplementedError

    def close_at_exit(self) -> None:
        self.before_close()

    def tick(self) -> None:
        """The collector may free an object of h5py's here, and would wait for h5py's lock while holding ours."""
        h5pys_lock = getattr(sys.modules.get("h5py._objects"), "phil", None) or system.new_lock()
        unattended.run(h5pys_lock, "", lambda: self._run(self.settle, wait=False))

    def before_child(self) -> None:
        self._run(lambda: self.settle(force=True), wait=True)

    def finish(self) -> None:
        self._run(self.close_at_exit, wait=True)

    def _run(self, action: Callable[[], None], wait: bool) -> None:
        def work() -> None:
            try:
                action()
            except sqlite3.Error as error:
                raise report.error(errno.EIO, f"not published: {error}", self.target) from error

        self.run_unattended(work, wait)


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

    def settle(self, force: bool = False) -> None:
        self.before_close()  # a connection that is dropped closes unseen
        if not self.users:
            self.turn.end()
            self.forget()

    def _confirm(self) -> None:
        try:
            self.turn.confirm()
        except OSError as error:
            # A rollback would put our old pages over what the next holder has committed.
            for suffix in ("", "-journal", "-wal") if is_failed_call(error) else ():
                descriptors.disable(descriptors.own_on_file(self.target + suffix))
            raise


Chosen = TypeVar("Chosen", bound=Session)


def join(kind: type[Chosen], target: str, user: object, *arguments: Any) -> Chosen:
    """The session for a real path. It lasts until `user` is closed or dropped."""
    with host.exclusive(f"joining {target} in process {runtime.process.id}"):
        for session in base.listed(kind):
            if session.serves(target):
                with session.mutex:
                    if session.is_listed():
                        session.users.add(user)
                        return session
        session = kind(target, *arguments)
        session.users.add(user)
        session.begin()
    session.start_ticking()
    return session


def exists(target: str) -> bool:
    return any(session.serves(target) for session in base.listed(Session))

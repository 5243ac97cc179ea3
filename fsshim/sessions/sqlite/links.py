"""What ties one connection to its route, and takes it to another."""

from __future__ import annotations

import os
import sqlite3
from typing import Any, Callable, TypeVar

from ...base import system
from . import dbfile, routes
from .replica_sessions import ReplicaSession

Result = TypeVar("Result")


class Link:
    def __init__(self, target: str, query: dict[str, str], arguments: dict[str, Any]) -> None:
        self.target, self.arguments, self._query = target, arguments, query
        self.route = routes.Route()
        self.is_read_only = query.get("mode") == "ro" or (
            system.access(target, os.F_OK) and not system.access(target, os.W_OK)
        )
        self.has_written = False
        # Keeps the session going until there is a connection.
        self.placeholder: object = _Placeholder()
        # The program's settings, as calls to repeat on another route.
        self._settings: dict[object, Callable[[sqlite3.Connection], object]] = {}

    def bind(self, connection: sqlite3.Connection) -> None:
        if self.route.session:
            self.route.session.users.add(connection)
        if self.route.seen:
            routes.readers[connection] = self.target
        self.placeholder = None

    def remember(self, key: object, setting: Callable[[sqlite3.Connection], object]) -> None:
        if not self.route.is_final:
            self._settings.pop(key, None)
            self._settings[key] = setting

    def run(self, connection: sqlite3.Connection, call: Callable[[], Result], writes: bool, ends: bool) -> Result:
        """Make a call into SQLite. `ends` marks a commit or a rollback."""
        writes = writes and not self.is_read_only
        if self._is_inherited():
            if writes and isinstance(self.route.session, ReplicaSession):
                reason = f"this connection came through fork; connect to {self.target} anew"
                raise sqlite3.OperationalError(f"fsshim: {reason}")
            return call()
        _ = connection.total_changes  # raises if it is closed
        with dbfile.as_sqlite_errors():
            if not self.route.is_final and not ends:
                if writes or routes.is_stale(self.target, self.route, self.is_read_only):
                    self._move(connection, writes)
            self.has_written |= writes
            session = self.route.session
            if session:
                session.enter(connection, call, writes, ends)
        ended = False
        try:
            result = call()
            ended = ends
            return result
        finally:
            if session:
                with dbfile.as_sqlite_errors():
                    session.leave(connection, call, ended)

    def close(self, connection: sqlite3.Connection, native: Callable[[], None]) -> None:
        session = self.route.session
        routes.readers.pop(connection, None)
        if not session or self._is_inherited():
            return None if isinstance(session, ReplicaSession) else native()
        with dbfile.as_sqlite_errors(), session.mutex:
            session.before_close()
            native()
            return session.close(connection)

    def _is_inherited(self) -> bool:
        return self.route.session is not None and self.route.session.is_inherited()

    def _move(self, connection: sqlite3.Connection, writing: bool) -> None:
        old = self.route
        if not system.access(self.target, os.F_OK) and old.session:  # renamed or deleted, which a replica follows
            self.route = old._replace(is_final=True)
            return
        new = routes.choose(self.target, self._query, connection, writing, lambda: dbfile.busy_timeout(connection))
        is_replaced = old.seen and new.seen and (old.seen[0] != new.seen[0] or (new.uri and old.seen != new.seen))
        if new.uri != old.uri or is_replaced:
            self._reopen(connection, new.uri or dbfile.uri(self.target, self._query))
        self.route = new
        if new.is_final:
            self._settings.clear()
        if old.session and old.session is not new.session:
            old.session.close(connection)

    def _reopen(self, connection: Any, uri: str) -> None:
        """Nothing has been written, so settings are all that there is to carry over. Open cursors read on."""
        kept = {name: getattr(connection, name) for name in ("row_factory", "text_factory")}
        options = {**self.arguments, "uri": True, "isolation_level": connection.isolation_level}
        if hasattr(connection, "autocommit"):
            options["autocommit"] = connection.autocommit
        del options["database"]
        was_in_transaction = connection.in_transaction
        sqlite3.Connection.__init__(connection, uri, **options)
        for setting in self._settings.values():
            setting(connection)
        for name, value in kept.items():
            setattr(connection, name, value)
        if was_in_transaction and not connection.in_transaction:
            sqlite3.Cursor(connection).execute("BEGIN")


class _Placeholder:
    pass

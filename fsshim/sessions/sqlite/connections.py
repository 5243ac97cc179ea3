"""Connections and cursors that tell their session of every call."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
from typing import Any, Callable, ContextManager, Iterator

from . import sessions

_QUERY = re.compile(r"(?:\s|--[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*(?:(with)|select|values|explain)\b", re.IGNORECASE)
_PRAGMA = re.compile(r"\s*pragma\s+(?:\w+\.)?(\w+)\s*([=(]?)", re.IGNORECASE)
_STORED_SETTINGS = "application_id auto_vacuum default_cache_size journal_mode schema_version user_version".split()
_UPKEEP = ("incremental_vacuum", "optimize", "wal_checkpoint")
_CHANGE = re.compile(r"\b(?:insert|update|delete|replace)\b", re.IGNORECASE)


class Connection(sqlite3.Connection):
    _fsshim_session: sessions.Session
    _fsshim_read_only: bool

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        return super().cursor(_with_base(factory, Cursor) if isinstance(factory, type) else factory)

    # The native shortcuts make their cursor without calling `cursor`.
    def execute(self, /, *args: Any) -> Any:
        return Connection.cursor(self).execute(*args)

    def executemany(self, /, *args: Any) -> Any:
        return Connection.cursor(self).executemany(*args)

    def executescript(self, /, *args: Any) -> Any:
        return Connection.cursor(self).executescript(*args)

    def commit(self) -> None:
        with _call(self, ends=True):
            super().commit()

    def rollback(self) -> None:
        with _call(self, ends=True):
            super().rollback()

    def __exit__(self, *args: Any) -> Any:
        with _call(self, ends=True):
            return super().__exit__(*args)

    def backup(self, target: sqlite3.Connection, **options: Any) -> None:
        with _call(self), _call(target, writes=True) if isinstance(target, Connection) else contextlib.nullcontext():
            super().backup(target, **options)

    if hasattr(sqlite3.Connection, "blobopen"):

        def blobopen(self, /, *args: Any, **options: Any) -> Any:
            with _call(self, writes=not options.get("readonly")):
                return super().blobopen(*args, **options)

    def close(self) -> None:
        session = self._fsshim_session
        if session.process != os.getpid():
            return None if isinstance(session, sessions.ReplicaSession) else super().close()
        with as_sqlite_errors(), session.mutex:
            session.before_close()
            super().close()
            session.close(self)


class Cursor(sqlite3.Cursor):
    def execute(self, /, *args: Any) -> Any:
        with _statement(self, writes=bool(args) and _may_write(args[0])):
            return super().execute(*args)

    def executemany(self, /, *args: Any) -> Any:
        with _statement(self, writes=True):
            return super().executemany(*args)

    def executescript(self, /, *args: Any) -> Any:
        with _statement(self, writes=True):
            return super().executescript(*args)


def open_in(
    session: sessions.Session, original: Callable[..., Any], arguments: dict[str, Any], read_only: bool
) -> sqlite3.Connection:
    factory = arguments.get("factory", sqlite3.Connection)

    def guarded(chosen: type) -> type:
        # On a class of its own, because a factory's __init__ may already run statements.
        members = {"_fsshim_session": session, "_fsshim_read_only": read_only, "__module__": chosen.__module__}
        return type(chosen.__name__, (_with_base(chosen, Connection),), members)

    options = {**arguments, "factory": guarded(factory) if isinstance(factory, type) else factory}
    connection: sqlite3.Connection = original(options.pop("database"), **options)
    if not isinstance(connection, Connection):  # a function made it
        try:
            connection.__class__ = guarded(type(connection))
        except TypeError as error:
            advice = "factory must give an instance of a subclass of sqlite3.Connection"
            raise sqlite3.NotSupportedError(f"fsshim: for {session.target}, {advice}") from error
    session.connections.add(connection)
    return connection


@contextlib.contextmanager
def as_sqlite_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failure = sqlite3.OperationalError(f"disk I/O error: {error}")
        vars(failure).update(sqlite_errorcode=10, sqlite_errorname="SQLITE_IOERR")
        raise failure from error


def _statement(cursor: Cursor, writes: bool) -> ContextManager[None]:
    if cursor.description:
        # Rows that it has not fetched would tie the replica to the old version.
        sqlite3.Cursor.execute(cursor, "")
    return _call(cursor.connection, writes)


@contextlib.contextmanager
def _call(connection: Any, writes: bool = False, ends: bool = False) -> Iterator[None]:
    session = connection._fsshim_session
    writes = writes and not connection._fsshim_read_only
    if session.process != os.getpid():
        if writes and isinstance(session, sessions.ReplicaSession):
            raise sqlite3.OperationalError(
                f"fsshim: this connection came through fork; connect to {session.target} anew"
            )
        yield
        return
    _ = connection.total_changes  # raises if it is closed
    with as_sqlite_errors(), session.mutex:
        session.connections.add(connection)
        session.enter(connection, writes, ends)
    ended = False
    try:
        yield
        ended = ends
    finally:
        with as_sqlite_errors(), session.mutex:
            session.leave(connection, ended)


def _may_write(sql: object) -> bool:
    if pragma := _PRAGMA.match(str(sql)):
        return pragma[1].lower() in (*_UPKEEP, *(_STORED_SETTINGS if pragma[2] else ()))
    query = _QUERY.match(str(sql))
    return not query or bool(query[1] and _CHANGE.search(str(sql)))


def _with_base(chosen: type, ours: type) -> type:
    """Ours comes between the program's class and SQLite's, where the program's `super()` calls arrive."""
    if issubclass(ours, chosen):
        return ours
    if not issubclass(chosen, ours) and chosen not in _derived:
        _derived[chosen] = type(chosen.__name__, (chosen, ours), {})
    return _derived.get(chosen, chosen)


_derived: dict[type, type] = {}

"""Connections and cursors that tell their link of every call."""

from __future__ import annotations

import re
import sqlite3
from functools import partial
from typing import Any, Callable

from .links import Link

_PARAMETERS = "database timeout detect_types isolation_level check_same_thread factory cached_statements uri".split()
_START = r"(?:\s|--[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*"
_QUERY = re.compile(_START + r"(?:(with)|select|values|explain)\b", re.IGNORECASE)
_BRACKET = re.compile(_START + r"(?:begin(?!\s+(?:immediate|exclusive))|commit|end|rollback)\b", re.IGNORECASE)
_PRAGMA = re.compile(r"\s*pragma\s+((?:\w+\.)?(\w+))\s*([=(]?)", re.IGNORECASE)
_STORED_SETTINGS = "application_id auto_vacuum default_cache_size journal_mode schema_version user_version".split()
_UPKEEP = ("incremental_vacuum", "optimize", "wal_checkpoint")
_CHANGE = re.compile(r"\b(?:insert|update|delete|replace)\b", re.IGNORECASE)
_SETTERS = """create_function create_aggregate create_window_function create_collation set_authorizer
set_progress_handler set_trace_callback enable_load_extension load_extension setlimit setconfig""".split()


class Connection(sqlite3.Connection):
    _fsshim_link: Link

    def __init__(self, /, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._fsshim_link.arguments = dict(zip(_PARAMETERS, args), **options)  # as the program's own class has them
        self._fsshim_link.bind(self)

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
        _run(self, super().commit, ends=True)

    def rollback(self) -> None:
        _run(self, super().rollback, ends=True)

    def __exit__(self, *args: Any) -> Any:
        return _run(self, partial(super().__exit__, *args), ends=True)

    def backup(self, target: sqlite3.Connection, **options: Any) -> None:
        call = partial(super().backup, target, **options)
        _run(self, partial(_run, target, call, writes=True) if isinstance(target, Connection) else call)

    if hasattr(sqlite3.Connection, "blobopen"):

        def blobopen(self, /, *args: Any, **options: Any) -> Any:
            return _run(self, partial(super().blobopen, *args, **options), writes=not options.get("readonly"))

    def close(self) -> None:
        self._fsshim_link.close(self, super().close)


class Cursor(sqlite3.Cursor):
    def execute(self, /, *args: Any) -> Any:
        link, sql = self.connection._fsshim_link, str(args[0] if args else "select")  # type: ignore[attr-defined]
        result = _statement(self, partial(super().execute, *args), _may_write(sql, link.has_written))
        if not link.route.is_final and (pragma := _PRAGMA.match(sql)) and pragma[3]:
            link.remember(pragma[1].lower(), lambda connection: sqlite3.Cursor(connection).execute(sql).close())
        return result

    def executemany(self, /, *args: Any) -> Any:
        return _statement(self, partial(super().executemany, *args), writes=True)

    def executescript(self, /, *args: Any) -> Any:
        return _statement(self, partial(super().executescript, *args), writes=True)


def open_on(link: Link, original: Callable[..., Any]) -> sqlite3.Connection:
    options = {**link.arguments, **({"database": link.route.uri, "uri": True} if link.route.uri else {})}
    factory = options.get("factory", sqlite3.Connection)

    def linked(chosen: type) -> type:
        # On a class of its own, because a factory's __init__ may already run statements.
        members = {"_fsshim_link": link, "__module__": chosen.__module__}
        return type(chosen.__name__, (_with_base(chosen, Connection),), members)

    try:
        options["factory"] = linked(factory) if isinstance(factory, type) else factory
        connection: sqlite3.Connection = original(options.pop("database"), **options)
        if not isinstance(connection, Connection):  # a function made it
            try:
                connection.__class__ = linked(type(connection))
            except TypeError as error:
                advice = "factory must give an instance of a subclass of sqlite3.Connection"
                raise sqlite3.NotSupportedError(f"fsshim: for {link.target}, {advice}") from error
        link.bind(connection)
        return connection
    finally:
        link.placeholder = None


def _remembered(name: str) -> Callable[..., Any]:
    def setter(connection: Connection, /, *args: Any, **options: Any) -> Any:
        result = getattr(super(Connection, connection), name)(*args, **options)
        key = (name, *(value for value in (*args, *options.values()) if isinstance(value, (str, int))))
        connection._fsshim_link.remember(key, lambda other: getattr(sqlite3.Connection, name)(other, *args, **options))
        return result

    return setter


def _statement(cursor: Cursor, call: Callable[[], Any], writes: bool) -> Any:
    if cursor.description:
        # Rows that it has not fetched would tie the replica to the old version.
        sqlite3.Cursor.execute(cursor, "")
    return _run(cursor.connection, call, writes)


def _run(connection: Any, call: Callable[[], Any], writes: bool = False, ends: bool = False) -> Any:
    return connection._fsshim_link.run(connection, call, writes, ends)


def _may_write(sql: str, has_written: bool) -> bool:
    """A writer's BEGIN counts, so that its transaction starts from the latest commit and stays there."""
    if pragma := _PRAGMA.match(sql):
        return pragma[2].lower() in (*_UPKEEP, *(_STORED_SETTINGS if pragma[3] else ()))
    if _BRACKET.match(sql):
        return has_written
    query = _QUERY.match(sql)
    return not query or bool(query[1] and _CHANGE.search(sql))


def _with_base(chosen: type, ours: type) -> type:
    """Ours comes between the program's class and SQLite's, where the program's `super()` calls arrive."""
    if issubclass(ours, chosen):
        return ours
    if not issubclass(chosen, ours) and chosen not in _derived:
        _derived[chosen] = type(chosen.__name__, (chosen, ours), {})
    return _derived.get(chosen, chosen)


_derived: dict[type, type] = {}

for _name in _SETTERS:
    if hasattr(sqlite3.Connection, _name):
        setattr(Connection, _name, _remembered(_name))

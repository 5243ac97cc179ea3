"""Looking at a local database file through connections of our own, which never wait."""

from __future__ import annotations

import _io
import contextlib
import os
import sqlite3
from typing import Iterator
from urllib.parse import quote, urlencode

from ...base.errors import is_failed_call
from ...filesystem import deleting, versions

_JOURNALS = ("-journal", "-wal")
_HEADER_BYTES = 100


def make_whole(path: str) -> bool:
    """Return whether the main file alone now holds every commit, and nothing else."""
    with _opened(path) as connection, _unless_locked():
        connection.execute("PRAGMA schema_version").fetchall()  # rolls back what a dead writer left
        busy, frames, moved = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()[0]
        return not busy and frames == moved
    return False


@contextlib.contextmanager
def held_still(path: str) -> Iterator[bool]:
    """Keep the main file as it is. Yields False if a writer is changing it already."""
    with _opened(path) as connection:
        is_held = False
        with _unless_locked():
            connection.execute("BEGIN")
            connection.execute("PRAGMA schema_version").fetchall()
            is_held = True
        yield is_held


def can_begin(path: str, kind: str) -> bool:
    with _opened(path) as connection, _unless_locked():
        connection.execute(f"BEGIN {kind}")
        return True
    return False


def back_up(source: str, destination: str) -> bool:
    def stop_if_locked(status: int, *_: int) -> None:
        if status in (5, 6):  # SQLITE_BUSY and SQLITE_LOCKED, which Python would try again for ever
            raise locked_error()

    with _opened(source) as reading, _opened(destination) as writing, _unless_locked():
        reading.backup(writing, progress=stop_if_locked)
        return True
    return False


def is_intact(path: str) -> bool:
    """With its journal in memory or turned off, a database does not survive a kill."""
    with contextlib.suppress(sqlite3.DatabaseError), _opened(path) as connection:
        with contextlib.suppress(sqlite3.OperationalError):  # the check needs a collation of the program's own
            if connection.execute("PRAGMA quick_check").fetchall() != [("ok",)]:
                return False
        return make_whole(path)
    return False


def header(path: str) -> bytes:
    with _io.open(path, "rb") as file:
        return file.read(_HEADER_BYTES)


def journals_of(path: str) -> list[str]:
    found = {suffix: versions.version_of(path + suffix) for suffix in _JOURNALS}
    return [suffix for suffix, version in found.items() if version and version.size]


def remove(path: str, journals_only: bool = False) -> None:
    for suffix in (*_JOURNALS, "-shm", *([] if journals_only else [""])):
        with contextlib.suppress(FileNotFoundError):
            deleting.delete(path + suffix)


def uri(path: str, query: dict[str, str]) -> str:
    return f"file:{quote(os.fsencode(path))}?{urlencode(query, quote_via=quote)}"


def locked_error() -> sqlite3.OperationalError:
    return _error("database is locked", 5, "SQLITE_BUSY")


def is_set(query: dict[str, str], name: str) -> bool:
    return query.get(name, "").lower() in ("1", "true", "yes", "on")


def busy_timeout(connection: sqlite3.Connection) -> float:
    with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
        return int(cursor.execute("PRAGMA busy_timeout").fetchall()[0][0]) / 1000


def in_transaction(connection: sqlite3.Connection) -> bool:
    try:
        return connection.in_transaction
    except sqlite3.ProgrammingError:  # it is closed
        return False


# These are classes because a generator that handles an exception makes a cycle, which keeps the job's cursors alive.


class as_sqlite_errors:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if is_failed_call(error):
            raise _error(f"disk I/O error: {error}", 10, "SQLITE_IOERR") from error


class _unless_locked:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        return isinstance(error, sqlite3.OperationalError) and "is locked" in str(error)


def _error(text: str, code: int, name: str) -> sqlite3.OperationalError:
    error = sqlite3.OperationalError(text)
    vars(error).update(sqlite_errorcode=code, sqlite_errorname=name)
    return error


def _opened(path: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.Connection(path, timeout=0, isolation_level=None))

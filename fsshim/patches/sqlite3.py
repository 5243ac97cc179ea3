"""sqlite3.connect. SQLite locks and writes from C, where no other patch sees it."""

from __future__ import annotations

import os
import sys

from ..base import late
from ..base.patcher import as_called_from
from ..filesystem import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..base.patcher import Function, Patcher
    from ..sessions import sqlite
else:
    sqlite = late.Module("fsshim.sessions.sqlite")

_PARAMETERS = "database timeout detect_types isolation_level check_same_thread factory cached_statements uri".split()


def apply(module: Any, patcher: Patcher) -> None:
    patcher.replace(module, "connect", lambda original: _connect(original, module.Connection))
    patcher.set(module.dbapi2, "connect", module.connect)  # the name that SQLAlchemy and Django use


def _connect(original: Function, native_class: Any) -> Function:
    def connect(*args: Any, **options: Any) -> Any:
        arguments = dict(zip(_PARAMETERS, args), **options)
        is_well_formed = len(arguments) == len(args) + len(options)
        path, query = _parse(
            arguments.get("database"), lambda: arguments.get("uri") or _always_reads_uris(native_class)
        )
        target = mounts.locate(path, for_locks=True) if is_well_formed else None
        if target and late.load(sqlite):
            connection = sqlite.connect(original, target, query, arguments)
            if connection is not None:
                return connection
        if len(args) > 1 and sys.version_info >= (3, 13):
            return as_called_from(1, original)(*args, **options)  # it warns of positional arguments
        return original(*args, **options)

    return connect


def _parse(database: Any, reads_uris: Function) -> tuple[str | None, dict[str, str]]:
    """The file that SQLite would open, if any, and the parameters of a URI."""
    try:
        name = os.fsdecode(database)
    except TypeError:
        return None, {}
    query: dict[str, str] = {}
    if name.startswith("file:") and reads_uris():
        name, _, parameters = name[len("file:") :].partition("#")[0].partition("?")
        if name.startswith("//"):
            authority, slash, rest = name[2:].partition("/")
            name = slash + rest if authority in ("", "localhost") else ""
        name = _unquote(name)
        pairs = (pair.partition("=") for pair in parameters.split("&") if pair)
        query = {_unquote(key): _unquote(value) for key, _, value in pairs}
    in_memory = name in ("", ":memory:") or query.get("mode") == "memory" or query.get("vfs") == "memdb"
    return None if in_memory else name, query


def _unquote(text: str) -> str:
    """Not urllib's, since nothing can be imported at shutdown."""
    first, *rest = os.fsencode(text).split(b"%")
    for part in rest:
        is_escape = len(part) >= 2 and not part[:2].strip(b"0123456789abcdefABCDEF")
        first += bytes([int(part[:2], 16)]) + part[2:] if is_escape else b"%" + part
    return os.fsdecode(first)


def _always_reads_uris(native_class: Any) -> bool:
    """Debian's build does, among others."""
    connection = native_class(":memory:")
    try:
        return bool(connection.execute("SELECT sqlite_compileoption_used('USE_URI')").fetchone()[0])
    finally:
        connection.close()

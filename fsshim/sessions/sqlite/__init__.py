"""SQLite databases on mounts that lack the locks or the writes it needs.

With its locking turned off, SQLite has no WAL and cannot keep one process's connections apart. So unless the
kernel's locks work, at least for this host, each process gets a local replica.
"""

from __future__ import annotations

import os
import sqlite3
from stat import S_ISREG
from typing import Any, Callable

from ...base import system
from ...base.errors import attempt
from ...base.pathnames import dirname
from ...copies import takeover
from ...filesystem import late_names
from . import connections, dbfile, routes, sessions
from .links import Link


def connect(
    original: Callable[..., sqlite3.Connection], target: str, query: dict[str, str], arguments: dict[str, Any]
) -> sqlite3.Connection | None:
    """A connection to a real path, or None if the native call will do, or will raise the right error."""
    mode, timeout = query.get("mode", "rwc"), arguments.get("timeout", 5.0)
    if mode not in ("ro", "rw", "rwc"):
        return None
    with dbfile.as_sqlite_errors():
        late_names.await_own(target)
        # SQLite's own descriptors must not be taken for those of an upload that is under way.
        if target not in routes.readers.values() and not sessions.exists(target):
            takeover.bring_mount_up_to_date(target)
        found = attempt(system.stat, target)
        can_open = S_ISREG(found.st_mode) if found else mode == "rwc" and system.access(dirname(target), os.W_OK)
        if not can_open or dbfile.is_set(query, "immutable"):
            return None
        link = Link(target, query, arguments)
        # What a function makes may be a connection whose calls cannot be followed.
        is_followable = isinstance(arguments.get("factory", sqlite3.Connection), type)
        link.route = routes.choose(target, query, link.placeholder, not is_followable, lambda: float(timeout))
    return None if link.route == routes.Route() else connections.open_on(link, original)

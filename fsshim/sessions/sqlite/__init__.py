"""SQLite databases on mounts that lack the locks or the writes it needs.

With its locking turned off, SQLite has no WAL and cannot keep one process's connections apart. So unless the
kernel's locks work, at least for this host, each process gets a local replica.
"""

from __future__ import annotations

import os
import posix
import sqlite3
from typing import Any, Callable

from ... import locks, report, settings
from ...filesystem import deleting, kinds, mounts, probe, scratch, versions
from ...pathnames import dirname
from ...staging import attaching
from . import connections, files, sessions

_NEEDED = (*probe.LIKE_A_DISK, "fsync", "unlink", "mmap")
_LARGEST_COPY_FOR_READING = 64 << 20
_TRUE = ("1", "true", "yes", "on")


def connect(
    original: Callable[..., sqlite3.Connection], target: str, query: dict[str, str], arguments: dict[str, Any]
) -> sqlite3.Connection | None:
    """A connection to a real path, or None if the native call will do, or will raise the right error."""
    mode = query.get("mode", "rwc")
    if mode not in ("ro", "rw", "rwc"):
        return None
    with connections.as_sqlite_errors():
        attaching.bring_mount_up_to_date(target)
        can_create = mode == "rwc" and posix.access(dirname(target), os.W_OK)
        if not (os.path.isfile(target) if os.path.lexists(target) else can_create) or _is_set(query, "immutable"):
            return None
        # Another process may have the journal open just as it is to be deleted.
        lacks = probe.missing(target, *_NEEDED) or (["rename"] if deleting.needs_closing(target) else [])
        if not lacks and (_is_set(query, "nolock") or query.get("vfs") in ("unix-none", "unix-dotfile")):
            return None  # the program has seen to locking itself
        plan = locks.plan(target, locks.FCNTL)
        scope = probe.scope(target, locks.FCNTL)
        if lacks or scope == kinds.FAILS:
            return _to_replica(original, target, query, arguments, lacks or ["fcntl"])
        if not plan.backend and settings.current().locks == "auto":
            # A mount that gets lock files for its renames gets them here too: two hosts would ruin the database.
            plan = plan._replace(own=True, backend=locks.plan(target, locks.PUBLISH).backend)
        # Any other connection can do harm by reading, as it takes another host's journal for a dead writer's.
        if not plan.backend or scope == kinds.CLUSTER or mode == "ro":
            return None
        with sessions.joined(sessions.HostSession, target) as session:
            session.lock(plan, lambda: float(arguments.get("timeout", 5.0)))
            return connections.open_in(session, original, arguments, read_only=False)


def _to_replica(
    original: Callable[..., sqlite3.Connection],
    target: str,
    query: dict[str, str],
    arguments: dict[str, Any],
    lacks: list[str],
) -> sqlite3.Connection:
    query = {name: value for name, value in query.items() if name not in ("vfs", "nolock")}
    found = versions.version_of(target)
    read_only = query.get("mode") == "ro" or bool(found and not posix.access(target, os.W_OK))
    mount = mounts.label(target)
    if found and not sessions.exists(target) and not files.journals_of(target):
        is_too_large = found.size > scratch.free_bytes()
        if is_too_large and not read_only:
            advice = f"{scratch.root()} has no room for a copy; set FSSHIM_SCRATCH to a larger disk"
            report.warn(f"{target} is opened read-only: {mount} {report.lacking(lacks)}, and {advice}")
        if is_too_large or (read_only and found.size > _LARGEST_COPY_FOR_READING):
            # Writers put a new file in its place, so the one that is open does not change.
            report.fallback(mount, "sqlite reading", f"{report.lacking(lacks)}; SQLite reads large files unlocked")
            name = files.uri(target, {**query, "mode": "ro", "immutable": "1"})
            return original(**{**arguments, "database": name, "uri": True})
    report.fallback(mount, "sqlite", f"{report.lacking(lacks)}; SQLite works on a local copy, which is copied back")
    with sessions.joined(sessions.ReplicaSession, target) as session:
        name = files.uri(session.replica.path, {**query, "mode": "ro" if read_only else "rw"})
        return connections.open_in(session, original, {**arguments, "database": name, "uri": True}, read_only)


def _is_set(query: dict[str, str], name: str) -> bool:
    return query.get(name, "").lower() in _TRUE

"""Which file a connection works on: the one on the mount, or a replica.

Finding out what a mount lacks takes writes, and so does a lock between hosts. So a connection starts on a route that
is good for reading, and gets its final one at its first write.
"""

from __future__ import annotations

import errno
import os
import weakref
from typing import Callable, NamedTuple

from ... import locks
from ...base import report, settings, system
from ...base.errors import attempt, is_failed_call
from ...filesystem import deleting, descriptors, kinds, mounts, probe, scratch, supervision
from ...locks import claims
from ...publish import recovery, transfer
from . import dbfile, sessions
from .replica_sessions import ReplicaSession
from .sessions import Session

_NEEDED = (*probe.LIKE_A_DISK, "fsync", "unlink", "mmap", "advisory-locks")
_LARGEST_COPY_FOR_READING = 64 << 20
# Where the header says that a database is in WAL mode, in which even a reader makes files beside it.
_WAL_AT, _WAL = 18, b"\2"

# The connections that read the file on the mount for now, and their targets.
readers: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


class Route(NamedTuple):
    # What SQLite opens. None stands for the program's own name.
    uri: str | None = None
    session: Session | None = None
    is_final: bool = True
    # For a reader of the file on the mount: its inode, size and time.
    seen: tuple[int, int, int] | None = None


def choose(target: str, query: dict[str, str], user: object, writing: bool, timeout: Callable[[], float]) -> Route:
    """`user` joins the route's session. Without `writing`, nothing is written unless SQLite could not do without."""
    found = attempt(system.stat, target)
    read_only = query.get("mode") == "ro" or bool(found and not system.access(target, os.W_OK))
    is_reader, lacks = read_only or not writing, _known_lacks(target)
    if found and is_reader and not lacks:
        try:
            if route := _in_place(target, found, read_only):
                return route
        except OSError as error:
            if not is_failed_call(error, *probe.UNSUPPORTED) or read_only:
                raise
            lacks = ["update"]  # as far as is known. The first write asks the probe.
    if not lacks:
        probe.missing(target, *_NEEDED, "fcntl", "rename", "replace")  # in one go
        # Another process may have the journal open just as it is to be deleted.
        lacks = _known_lacks(target) or (["rename"] if deleting.needs_closing(target) else [])
    if not lacks and supervision.is_supervised():
        lacks = probe.missing(target, "rename", "replace")  # or the supervisor would make a copy of its own
    if _locks_itself(query) and lacks in ([], ["fcntl"]):
        return Route()
    if lacks and found and is_reader and _is_too_large_to_copy(target, found):
        # Writers put a new file in its place, so the one that is open does not change.
        remark = f"{report.lacking(lacks)}; SQLite reads large files unlocked"
        report.fallback(mounts.label(target), "sqlite reading", remark)
        return Route(dbfile.uri(target, {**query, "mode": "ro", "immutable": "1"}), None, False, _identity(found))
    if lacks:
        return _to_replica(target, query, user, lacks, read_only)._replace(is_final=read_only or writing or not found)
    plan = locks.plan(target, locks.FCNTL)
    if probe.scope(target, locks.FCNTL) == kinds.CLUSTER or read_only:
        return Route()
    if not plan.backend and settings.current().locks == "auto" and probe.missing(target, "rename", "replace"):
        # A mount that gets lock files for its renames gets them here too: two hosts would ruin the database.
        plan = plan._replace(own=True, backend=locks.plan(target, locks.PUBLISH).backend)
    if not plan.backend or supervision.is_supervised():  # which takes the same lock for SQLite's own
        return Route()
    session = sessions.join(sessions.HostSession, target, user, plan)
    if not (session.turn.take(0) or session.turn.take(max(timeout(), sessions.HANDOVER_SECONDS))):
        session.close(user)
        raise dbfile.locked_error()
    return Route(None, session)


def is_stale(target: str, route: Route, read_only: bool) -> bool:
    """Whether a reader of the file on the mount has to choose again."""
    if not route.seen:
        return False
    recovery.settle(target)
    found = attempt(system.stat, target)
    return bool(found and (_identity(found) != route.seen or (not read_only and _has_writer(target))))


def _in_place(target: str, found: os.stat_result, read_only: bool) -> Route | None:
    """None if SQLite cannot simply read it where it is."""
    if _is_known_well(target) and _needs_no_lock(target, read_only):
        return Route()
    if settings.current().locks not in ("auto", "local") or not locks.reader_plan(target, locks.FCNTL).kernel:
        return None
    is_wal = _byte_at(target, _WAL_AT, os.O_RDONLY if read_only else os.O_RDWR) == _WAL
    return None if is_wal or (not read_only and _has_writer(target)) else Route(is_final=False, seen=_identity(found))


def _is_too_large_to_copy(target: str, found: os.stat_result) -> bool:
    is_large = found.st_size > min(_LARGEST_COPY_FOR_READING, scratch.free_bytes())
    return is_large and not sessions.exists(target) and not dbfile.journals_of(target)


def _to_replica(target: str, query: dict[str, str], user: object, lacks: list[str], read_only: bool) -> Route:
    remark = f"{report.lacking(lacks)}; SQLite works on a local copy, which is copied back"
    report.fallback(mounts.label(target), "sqlite", remark)
    session = sessions.join(ReplicaSession, target, user)
    query = {name: value for name, value in query.items() if name not in ("vfs", "nolock")}
    return Route(dbfile.uri(session.replica.path, {**query, "mode": "ro" if read_only else "rw"}), session)


def _known_lacks(target: str) -> list[str]:
    lacks = [name for name in (*_NEEDED, "fcntl") if probe.known(target, name) is False]
    needs_closing = [probe.known(target, name) for name in ("rename", "unlink", "unlink-open")] == [False, True, False]
    return lacks or ["rename"] * needs_closing


def _is_known_well(target: str) -> bool:
    return probe.known_to_work(target, *_NEEDED, "fcntl", "rename", "replace")


def _needs_no_lock(target: str, read_only: bool) -> bool:
    plan = locks.plan(target, locks.FCNTL)
    return read_only or not plan.backend or probe.scope(target, locks.FCNTL) == kinds.CLUSTER


def _locks_itself(query: dict[str, str]) -> bool:
    return dbfile.is_set(query, "nolock") or query.get("vfs") in ("unix-none", "unix-dotfile")


def _has_writer(target: str) -> bool:
    """A connection that may write takes another host's journal for a dead writer's, and rolls it back."""
    if claims.FolderLease(claims.folder_for(target, locks.FCNTL)).has_live_claims():
        return True
    return attempt(_first_byte, f"{target}-journal") not in (None, b"", b"\0")


def _byte_at(target: str, position: int, flags: int) -> bytes:
    """Closing a descriptor would end the locks of this process's other connections, so theirs is used if any."""
    for descriptor in descriptors.own_on_file(target) + descriptors.own_on_file(target, writers=False):
        if (byte := attempt(system.pread, descriptor, 1, position)) is not None:
            return byte
    try:
        descriptor = system.open(target, flags)
    except OSError as error:
        if not is_failed_call(error, errno.EACCES, errno.EROFS):
            raise
        return b""  # SQLite meets that too, and knows what to do
    with transfer.closing(descriptor):
        return system.pread(descriptor, 1, position)


def _first_byte(path: str) -> bytes:
    with transfer.closing(system.open(path, os.O_RDONLY)) as descriptor:
        return system.read(descriptor, 1)


def _identity(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_ino, found.st_size, found.st_mtime_ns

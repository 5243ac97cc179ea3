"""What dead processes left in scratch: publishing what is whole, and keeping the rest within bounds."""

from __future__ import annotations

import contextlib
import functools
import os
import posix
import time
from typing import Any, Iterator

from .. import report, runtime
from ..errors import ignoring
from ..filesystem import host, scratch
from ..pathnames import join
from ..publishing import recovery
from ..publishing.recovery import Outcome
from . import entries, trees
from .copies import Conflict, Copy
from .entries import APPEND, KEPT, Record

# Unfinished copies are kept for a person to salvage, but not for ever. Whole ones are never deleted.
_TORN_COUNT = 8
_TORN_SECONDS = 7 * 24 * 3600
_BUSY_SECONDS = 0.5


def recover(dry_run: bool = False, only_appends: bool = False, replicas: Any = None) -> Iterator[Outcome]:
    for root in scratch.existing_roots():
        for folder in sorted(entries.all_folders(root), key=_turn):
            copy = Copy(folder)
            glimpse = copy.read()
            if glimpse and glimpse.name == entries.REPLICA:
                from ..sessions.sqlite import replicas

                if committed := replicas.recover(copy, glimpse, dry_run):
                    yield committed
                    continue
            if only_appends and (not glimpse or glimpse.access != APPEND or not _is_abandoned(copy, glimpse)):
                continue
            with _unless_busy(copy, _BUSY_SECONDS) as is_free:
                busy = glimpse and Outcome(recovery.IN_PROGRESS, str(glimpse.target), "it is being published")
                outcome = _recover(copy, copy.read(), dry_run) if is_free else busy
            if outcome:
                yield outcome
        if not dry_run and not only_appends:
            _sweep(root)


def publish_appends() -> None:
    for outcome in recover(only_appends=True):
        if outcome.result == recovery.FAILED:
            report.warn(f"{outcome.path}: {outcome.detail}")


def sweep_once() -> None:
    _sweep_once(scratch.root())


def discard(copy: Copy) -> None:
    with ignoring():
        scratch.remove_tree(copy.folder)


@functools.lru_cache(maxsize=None)
def _sweep_once(root: str) -> None:
    with ignoring():
        _sweep(root)


@contextlib.contextmanager
def _unless_busy(copy: Copy, seconds: float) -> Iterator[bool]:
    """Lock an entry, but do not wait out somebody's upload."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(host.HostLock(copy.table)) as lock:
        while not (is_free := lock.acquire(copy.folder, wait=False)) and time.monotonic() < deadline:
            runtime.sleep(0.02)
        yield is_free


def _sweep(root: str) -> None:
    torn = 0
    for folder in sorted(entries.all_folders(root), key=_modified, reverse=True):
        copy = Copy(folder)
        with _unless_busy(copy, 0) as is_free:
            if not is_free:
                continue
            record = copy.read()
            if record is None:
                if not posix.access(join(folder, "record.json"), os.F_OK):
                    discard(copy)
            elif _is_abandoned(copy, record) and not _has_data(copy, record):
                copy.remove(record)
            elif _is_abandoned(copy, record) and not _is_whole(copy, record):
                torn += 1
                if torn > _TORN_COUNT or copy.age() > _TORN_SECONDS:
                    copy.remove(record)
    with contextlib.suppress(FileNotFoundError):
        for link in list(posix.scandir(join(root, entries.FOLDER))):
            if link.is_symlink() and not link.is_dir():
                with contextlib.suppress(FileNotFoundError):
                    posix.unlink(link.path)


def _recover(copy: Copy, record: Record | None, dry_run: bool) -> Outcome | None:
    if record is None:
        unreadable = posix.access(join(copy.folder, "record.json"), os.F_OK)
        return (
            Outcome(recovery.LEFT, copy.folder, "its record is damaged or from a newer fsshim") if unreadable else None
        )
    target = str(record.target)
    if not _is_abandoned(copy, record):
        return Outcome(recovery.IN_PROGRESS, target, "a live process has it open") if record.target else None
    if not _has_data(copy, record):
        return None
    local = copy.data if record.is_tree else copy.local(record)
    if not _is_whole(copy, record):
        return Outcome(recovery.LEFT, target, f"its writer died before finishing it; what it wrote is in {local}")
    outcome = Outcome(recovery.FINISHED, target, f"published from {local}")
    if dry_run:
        return outcome
    try:
        record.state = None
        trees.publish_entry(copy, record) if record.is_tree else copy.publish(record)
    except Conflict as conflict:
        outcome = Outcome(recovery.KEPT_BOTH, target, str(conflict.strerror))
    except OSError as error:
        return Outcome(recovery.FAILED, target, f"{error}; its data is kept in {local}")
    if record.is_tree or not copy.is_open(record):
        copy.remove(record)
    return outcome


def _is_abandoned(copy: Copy, record: Record) -> bool:
    if record.is_tree:
        return bool(record.state) or copy.lost_a_writer(record)
    return not copy.is_open(record)


def _has_data(copy: Copy, record: Record) -> bool:
    if record.is_tree:
        return any(names for _, _, names in os.walk(copy.data))
    return posix.access(copy.local(record), os.F_OK) and (bool(record.state) or copy.is_dirty(record))


def _is_whole(copy: Copy, record: Record) -> bool:
    if record.state:
        return record.state == KEPT
    return bool(record.order) and record.boot == host.boot() if record.is_tree else copy.is_whole(record)


def _turn(folder: str) -> float:
    """Of several versions the newest gets the name, and goes first. Rows follow, the oldest first."""
    record = Copy(folder).read()
    return _modified(folder) if record and record.access == APPEND else -_modified(folder)


def _modified(folder: str) -> float:
    try:
        return posix.stat(folder).st_mtime
    except FileNotFoundError:
        return 0.0

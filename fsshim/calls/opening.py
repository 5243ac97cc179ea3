"""open(2) for mounts that cannot write in place: decide between the mount itself and a copy."""

from __future__ import annotations

import _thread
import contextlib
import errno
import fcntl
import os
import posix
import stat
from typing import Iterator

from ..errors import ignoring
from ..filesystem import descriptors, mounts, probe, versions
from ..publishing import recovery, transfer
from ..staging import attaching, diverting, entries, pending, streams
from ..staging.copies import Copy
from ..staging.entries import APPEND, STREAM, UPDATE

_SPECIAL = os.O_DIRECTORY | getattr(os, "O_PATH", 0)  # O_TMPFILE includes O_DIRECTORY


def open_descriptor(target: str, flags: int, permissions: int, supervised: bool = False) -> int | None:
    """A descriptor for a real path, or None if the native open will do.

    A `supervised` descriptor belongs to a Handle, which moves to a copy when it stops writing straight through.
    """
    if flags & _SPECIAL:
        return None
    is_reader = flags & os.O_ACCMODE == os.O_RDONLY
    try:
        if is_reader:
            return _open_for_reading(target, flags)
        return _open_for_writing(target, flags, permissions, supervised)
    except OSError as error:
        # A signal handler has interrupted our own work on this file. Reading and appending need no lock.
        only_adds = flags & os.O_APPEND and not flags & (os.O_TRUNC | os.O_EXCL)
        folder = entries.indexed_folder(target) if error.errno == errno.EDEADLK and (is_reader or only_adds) else None
        record = Copy(folder).read() if folder else None
        if not folder or not record:
            raise
        with pending.retiring(Copy(folder)):
            return Copy(folder).open(record, flags)


def _open_for_writing(target: str, flags: int, permissions: int, supervised: bool) -> int | None:
    recovery.settle(target)
    if probe.known_to_work(target, *probe.LIKE_A_DISK, "overwrite") and not entries.indexed_folder(target):
        return None
    try:
        mode = posix.lstat(target).st_mode
    except FileNotFoundError:
        mode = 0
    if mode and not stat.S_ISREG(mode):
        return None
    if not _needs_copy(target, flags, bool(mode), supervised) and not _has_copy(target):
        if flags & os.O_TRUNC and mode:
            transfer.clear_the_way(target)
        is_stream = supervised or not flags & os.O_RDWR
        return _open_stream(target, flags, permissions) if is_stream and lacks(target) else None
    starts_empty = flags & os.O_TRUNC or not mode
    access = (
        APPEND if flags & os.O_APPEND and not flags & os.O_TRUNC else STREAM if starts_empty and supervised else UPDATE
    )
    with attaching.attach(target, flags, access, permissions) as (copy, record):
        descriptor = copy.open(record, flags)
    if not supervised:
        may_be_mapped(copy, flags)
        pending.when_closed(descriptor, copy)
    return descriptor


def lacks(target: str) -> list[str]:
    return probe.missing(target, *probe.LIKE_A_DISK)


def copy_behind(descriptor: int) -> Copy | None:
    with contextlib.suppress(OSError, TypeError):
        folder = entries.folder_holding(mounts.descriptor_path(descriptor))
        return Copy(folder) if folder else None
    return None


def escalate(copy: Copy, access: str) -> None:
    with copy.locked() as record:
        if record:
            copy.escalate(record, access)


@contextlib.contextmanager
def updating(copy: Copy) -> Iterator[None]:
    """For a change in place through a descriptor that may be one for appending."""
    with copy.locked() as record:
        if record:
            copy.escalate(record, UPDATE)
        yield


def check_rows(copy: Copy) -> None:
    """If a mapping has changed what a log had already published, publishing its new rows is not enough."""
    with copy.locked() as record:
        if record and record.access == APPEND and record.base and record.synced and not record.diverged:
            size, _, checksum = record.base
            is_comparable = checksum is not None and size == record.synced[0]
            if is_comparable and checksum != versions.checksum(copy.local(record), size):
                record.access, record.synced = UPDATE, None
                copy.save(record)


def may_be_mapped(copy: Copy, flags: int) -> None:
    if flags & os.O_ACCMODE == os.O_RDWR:
        with copy.locked() as record:
            if record and record.checksum is None and record.access != APPEND:
                # If it is dirty already, the next publish takes the real one.
                size = 0 if copy.is_dirty(record) else posix.stat(copy.local(record)).st_size
                record.checksum = versions.checksum(copy.local(record), size)
                copy.save(record)


def return_to_mount(descriptor: int) -> None:
    """mkstemp asks for read-write, whatever is to come. If the file is still untouched, stream it after all."""
    copy = copy_behind(descriptor)
    with copy.locked() if copy else contextlib.nullcontext() as record:
        if not copy or not record or not record.target or posix.fstat(descriptor).st_size:
            return
        if (record.base and record.base.size) or not copy.is_only_user(descriptor):
            return
        try:
            transfer.clear_the_way(record.target)
            stream = posix.open(record.target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, record.permissions)
        except OSError:
            return
        descriptors.redirect(descriptor, stream)
        _close_duplicate(stream)
        copy.remove(record)


def catch_up(descriptor: int, target: str) -> None:
    """A lock was granted, and its holder must find what the last one wrote, which may be a new file."""
    copy = copy_behind(descriptor)
    if copy:
        with copy.locked() as record:
            if record and not copy.is_written_by_library() and not copy.is_current(record, thorough=True):
                if record.access == APPEND:
                    pending.publish(copy, record)
                if versions.version_of(target) and not copy.is_dirty(record):
                    copy.fetch(record)
    elif fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY and lacks(target):
        with contextlib.suppress(FileNotFoundError):
            is_behind = descriptors.is_deleted(descriptor) or entries.indexed_folder(target)
            newer = _open_for_reading(target, os.O_RDONLY) if is_behind else None
            if newer is not None:
                with transfer.closing(newer):
                    posix.lseek(newer, posix.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                    descriptors.redirect(descriptor, newer)


def _close_duplicate(descriptor: int) -> None:
    with ignoring():  # rclone answers the close of an empty file's duplicate with an error
        posix.close(descriptor)


def _open_stream(target: str, flags: int, permissions: int) -> int:
    """Write-only, whatever was asked: a Handle that reads has moved to a copy by then."""
    flags = flags & ~os.O_ACCMODE | os.O_WRONLY
    descriptor = posix.open(target, flags, permissions)
    if flags & os.O_TRUNC and posix.fstat(descriptor).st_size:
        # rclone shows the old size until the first write, or until the handle is closed.
        posix.close(descriptor)
        posix.truncate(target, 0)
        descriptor = posix.open(target, flags, permissions)
    streams.names[descriptor] = target
    return descriptor


def _open_for_reading(target: str, flags: int) -> int | None:
    if streams.of(target):
        attaching.finish_uploads(target)
    with attaching.existing(target) as found:
        if found:
            return found[0].open(found[1], flags)
    if flags & os.O_CREAT:
        return None
    descriptor = recovery.open_whole(target, flags)
    diverting.reading_threads[descriptor] = _thread.get_ident()
    return descriptor


def _has_copy(target: str) -> bool:
    with attaching.existing(target) as found:
        return bool(found)


def _needs_copy(target: str, flags: int, exists: bool, supervised: bool) -> bool:
    missing = set(lacks(target))
    in_place = bool(missing & set(probe.IN_PLACE))
    reads = flags & os.O_ACCMODE == os.O_RDWR
    if missing and streams.of(target):
        return True  # two writers with a position each
    if flags & os.O_APPEND:
        return "append" in missing or (reads and in_place)
    if flags & os.O_TRUNC or (flags & os.O_CREAT and (flags & os.O_EXCL or not exists)):
        return reads and in_place and not supervised
    return in_place

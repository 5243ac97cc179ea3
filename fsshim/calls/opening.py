"""open(2): the mount itself wherever it can take the file, and otherwise a copy."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Sequence

from ..base import report, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname
from ..copies import attaching, entries, merging, takeover, writing
from ..copies.attaching import copy_behind as copy_behind
from ..copies.copy import Copy
from ..copies.ledger import APPEND, STREAM, UPDATE
from ..copies.state import Kind, Users
from ..files import reservations, streams
from ..filesystem import descriptors, kinds, late_names, mounts, open_files, probe, unfinished, versions
from ..filesystem.kinds import Quirk
from ..filesystem.mounts import Place
from ..filesystem.open_files import State
from ..publish import records, recovery, transfer
from .closing import close as close

_SPECIAL = os.O_DIRECTORY | getattr(os, "O_PATH", 0)  # O_TMPFILE includes O_DIRECTORY


def open_descriptor(
    target: str, flags: int, permissions: int, needs: Sequence[str] = (), can_move_to_copy: bool = False
) -> int | None:
    """A descriptor for a real path, or None if the native open will do.

    A writer gets a copy if the mount lacks any of its further `needs`. `can_move_to_copy` says that the caller will see
    the first call that the mount cannot take, and will move the descriptor then.
    """
    if flags & _SPECIAL:
        return None
    place = mounts.place(target)
    is_reader = flags & os.O_ACCMODE == os.O_RDONLY
    try:
        if is_reader:
            flags = _create_for_reader(place, flags, permissions)
            return late_names.retrying(lambda: _open_for_reading(place, flags), place)
        found = late_names.retrying(
            lambda: _open_for_writing(place, flags, permissions, needs, can_move_to_copy), place
        )
        if found in open_files.table:
            open_files.table[found].is_readable = bool(flags & os.O_RDWR)
        return found
    except OSError as error:
        # A signal handler has interrupted our own work on this file. Reading and appending need no lock.
        only_adds = flags & os.O_APPEND and not flags & (os.O_TRUNC | os.O_EXCL)
        folder = entries.indexed_folder(target) if error.errno == errno.EDEADLK and (is_reader or only_adds) else None
        ledger = Copy(folder).read() if folder else None
        if not folder or not ledger:
            raise
        with Copy(folder).retiring():
            return Copy(folder).open(ledger, flags)


def target_of(descriptor: int) -> str | None:
    """The real path of the file that it streams to, or whose copy it is on."""
    local = attempt(mounts.descriptor_path, descriptor) or ""
    staged = attaching.target_of(local)
    return staged[1] if staged else local if descriptor in streams.of(local) else None


def has_streams() -> bool:
    return streams.are_any()


def is_busy(target: str) -> bool:
    """Whether this host has bytes for the file that the mount may not show. It costs the mount nothing."""
    is_ours = streams.of(target) or writing.concerns(target)
    return bool(is_ours or entries.indexed_folder(target) or reservations.exists(target))


def catch_up(descriptor: int, target: str) -> None:
    """A lock was granted, and its holder must find what the last one wrote, which may be a new file."""
    copy = copy_behind(descriptor)
    if copy:
        with copy.locked() as ledger:
            if ledger and copy.users(ledger) is not Users.LIBRARY and not copy.is_current(ledger, thorough=True):
                if ledger.kind is Kind.LOG:
                    copy.publish(ledger)
                if versions.version_of(target) and not copy.is_dirty(ledger):
                    merging.fetch(copy, ledger, copy.local(ledger))
    elif not descriptors.flags_of(descriptor) & os.O_ACCMODE:
        is_behind = descriptors.is_deleted(descriptor) or entries.indexed_folder(target)
        with ignoring(errno.ENOENT):
            if is_behind and probe.missing(target, *probe.LIKE_A_DISK):
                newer = _open_for_reading(mounts.place(target), os.O_RDONLY)
                if newer is not None:
                    with transfer.closing(newer):
                        system.lseek(newer, system.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                        descriptors.redirect(descriptor, newer)


def _open_as_given(target: Place, flags: int, permissions: int = 0) -> int:
    name, dir_fd = target.given or (target, None)
    with ignoring(errno.ESTALE):
        return unfinished.retrying(lambda: system.open(name, flags, permissions, dir_fd=dir_fd), target)
    # gcsfuse remembers a file that another host has replaced, until its folder is listed.
    attempt(system.listdir, dirname(target))
    return system.open(name, flags, permissions, dir_fd=dir_fd)


def _create_for_reader(target: Place, flags: int, permissions: int) -> int:
    """flock(1) makes its file so. On some mounts only a writer can. Return the flags that are left."""
    if flags & os.O_CREAT and not versions.version_of(target) and probe.missing(target, "read-while-writing"):
        with ignoring(errno.EEXIST):
            system.close(_open_as_given(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions))
            return flags & ~(os.O_CREAT | os.O_EXCL)
    return flags


def _open_for_reading(place: Place, flags: int) -> int | None:
    descriptor = None if flags & os.O_CREAT or is_busy(place) else _open_if_undisturbed(place, flags)
    if descriptor is None:
        target = place.exact(follow=not flags & os.O_NOFOLLOW)
        if not target:
            return None
        if streams.of(target) or reservations.exists(target):
            takeover.finish_uploads(target)
        with attaching.existing(target) as found:
            if found:
                return found[0].open(found[1], flags)
        if flags & os.O_CREAT:
            return None
        descriptor = unfinished.retrying(lambda: recovery.open_whole(target, flags), target)
    open_files.add(descriptor).reader = system.thread_id()
    return descriptor


def _open_if_undisturbed(target: Place, flags: int) -> int | None:
    """The records are read after the open, so that a move which starts in between is seen too."""
    try:
        descriptor = _open_as_given(target, flags)
    except (FileNotFoundError, PermissionError):  # Mountpoint refuses a file that is being copied into place
        if records.may_be_hiding(target):
            return None
        raise
    try:
        real = mounts.descriptor_path(descriptor)  # which tells where a link led, for no request
        real = target if real == target else real
        if not (real is not target and is_busy(real)):
            if not (records.may_touch(real, is_file=True) and records.touching(real)):
                return descriptor
    except BaseException:
        system.close(descriptor)
        raise
    system.close(descriptor)
    return None


def _open_for_writing(place: Place, flags: int, permissions: int, needs: Sequence[str], can_move: bool) -> int | None:
    descriptor = _open_if_known_to_work(place, flags, permissions, needs, can_move)
    if descriptor is not None:
        return descriptor
    late_names.await_own(place)
    target = place.exact(follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
    if not target:
        system.stat(dirname(place))  # raises if it is missing, which it may be only for now
        return None
    recovery.settle(target)
    found = attempt(system.lstat, target)
    if found and not stat.S_ISREG(found.st_mode):
        return None
    starts_empty = bool(flags & os.O_TRUNC or (flags & os.O_CREAT and (flags & os.O_EXCL or not found)))
    if not found and not starts_empty and not is_busy(target):
        recovery.settle(target, fresh=True)  # another host may be replacing it
        system.lstat(target)  # raises; some mounts would hide the reason behind their refusal to update
    if flags & os.O_APPEND and starts_empty and can_move and not needs:
        descriptor = _open_new_log(target, flags, permissions, exists=found is not None)
        if descriptor is not None:
            return descriptor
    with reservations.handed_over(target):
        needed = dict.fromkeys((*needs, *_needs_of(target, flags, starts_empty, can_move)))
        if probe.missing(target, *needed) or _has_copy(target):
            may_return = starts_empty or not kinds.has(target, Quirk.UPLOAD_BLOCKS_NAME)  # where the mount would do it
            try:
                return _open_copy(target, flags, permissions, starts_empty, can_move, may_return)
            except entries.NoRoom:
                if not starts_empty or streams.of(target) or _has_copy(target):
                    raise
                report.notice(mounts.label(target), "no room", "scratch has no room; new files are left to the mount")
        if flags & os.O_TRUNC and found:
            transfer.clear_the_way(target)
        if flags & os.O_APPEND and flags & os.O_RDWR and can_move and probe.missing(target, *probe.IN_PLACE):
            flags = flags & ~os.O_ACCMODE | os.O_WRONLY  # HDFS would open it for reading only
        return open_stream(target, flags, permissions)


def _open_if_known_to_work(
    place: Place, flags: int, permissions: int, needs: Sequence[str], can_move: bool
) -> int | None:
    """The usual case, which costs the mount no more than it would without fsshim."""
    certain = (*needs, *_needs_of(place, flags, bool(flags & (os.O_TRUNC | os.O_EXCL)), can_move))
    if flags & os.O_APPEND and flags & os.O_RDWR:
        certain += probe.IN_PLACE
    if not probe.known_to_work(place, *certain) or is_busy(place):
        return None
    if records.may_touch(place, is_file=True) and records.touching(place):
        return None
    try:
        return open_stream(place, flags | os.O_NOFOLLOW, permissions)
    except OSError as error:
        may_be_refused = error.errno in probe.UNSUPPORTED and flags & os.O_TRUNC and not flags & os.O_EXCL
        if error.errno != errno.ELOOP and not (may_be_refused and probe.missing(place, "overwrite")):
            raise
    return None


def _open_new_log(target: Place, flags: int, permissions: int, exists: bool) -> int | None:
    """A mount that cannot append still takes a log as an upload, which it completes even if the job is killed."""
    is_unwise_to_ask = kinds.has(target, Quirk.KEEPS_PROBE_FILES) and probe.known(target, "append") is None
    if streams.of(target) or not (is_unwise_to_ask or probe.missing(target, "append")):
        return None
    with reservations.reserving(target) as is_granted:
        if not is_granted or _has_copy(target):
            return None
        if exists and not flags & os.O_EXCL:
            transfer.clear_the_way(target)
        # A log that another host is replacing is missing for a moment.
        gives_up_contents = flags & (os.O_TRUNC | os.O_EXCL)
        with ignoring(errno.EEXIST), contextlib.nullcontext() if gives_up_contents else recovery.publish_lock(target):
            descriptor = open_stream(target, flags if exists else flags | os.O_EXCL, permissions)
            takeover.offer(target)
            return descriptor
    return None


def _open_copy(target: str, flags: int, permissions: int, starts_empty: bool, can_move: bool, may_return: bool) -> int:
    access = APPEND if flags & os.O_APPEND and not flags & os.O_TRUNC else STREAM if starts_empty else UPDATE
    with attaching.attach(target, flags, access, permissions) as (copy, ledger):
        if access == UPDATE and copy.users(ledger) < Users.WRITERS:
            copy.start_changing(ledger, UPDATE)
        if flags & os.O_RDWR and access != APPEND and not can_move:
            copy.note_mapping(ledger)  # C code may do anything with it
        writing.register_with_keeper(copy, ledger)
        descriptor = copy.open(ledger, flags)
        is_empty = may_return and not system.fstat(descriptor).st_size
        open_files.add(descriptor, State.ON_EMPTY_COPY if is_empty else State.ON_COPY)
        return descriptor


def _needs_of(target: str, flags: int, starts_empty: bool, can_move: bool) -> tuple[str, ...]:
    """What the mount must be able to do to take this open. Every mount takes a new file from start to end."""
    others = streams.of(target)
    both_append = flags & os.O_APPEND and not flags & os.O_TRUNC and all(map(descriptors.appends, others))
    if others and not both_append:
        return probe.LIKE_A_DISK  # two writers with a position each
    unseen = probe.IN_PLACE if flags & os.O_RDWR and not can_move else ()
    return ("append", *unseen) if flags & os.O_APPEND else unseen if starts_empty else probe.IN_PLACE


def open_stream(target: Place, flags: int, permissions: int) -> int:
    descriptor = _open_as_given(target, flags, permissions)
    try:
        streams.forget(descriptor)
        if not probe.known_to_work(target, *probe.LIKE_A_DISK):
            if flags & os.O_TRUNC and kinds.has(target, Quirk.OLD_SIZE_AFTER_O_TRUNC):
                if system.fstat(descriptor).st_size:
                    stale, descriptor = descriptor, -1
                    system.close(stale)
                    system.truncate(target, 0)
                    descriptor = _open_as_given(target, flags, permissions)
            streams.add(descriptor)
        return descriptor
    except BaseException:
        attempt(system.close, descriptor)
        raise


def _has_copy(target: str) -> bool:
    with attaching.existing(target) as found:
        return bool(found)

"""open(2) and close(2): the mount itself wherever it can take the file, and otherwise a copy."""

from __future__ import annotations

import errno
import os
import stat
from typing import Callable, Sequence

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname
from ..copies import attaching, diverting, entries, merging, takeover, writeback, writing
from ..copies.attaching import copy_behind as copy_behind
from ..copies.copy import Copy
from ..copies.entries import APPEND, STREAM, UPDATE
from ..files import streams
from ..filesystem import descriptors, kinds, late_names, mounts, probe, versions
from ..filesystem.mounts import Place
from ..publish import records, recovery, transfer

_SPECIAL = os.O_DIRECTORY | getattr(os, "O_PATH", 0)  # O_TMPFILE includes O_DIRECTORY


def open_descriptor(
    target: str, flags: int, permissions: int, needs: Sequence[str] = (), supervised: bool = False
) -> int | None:
    """A descriptor for a real path, or None if the native open will do.

    A writer gets a copy if the mount lacks any of its further `needs`. A `supervised` descriptor belongs to a Stream,
    which moves to a copy when it stops writing straight through.
    """
    if flags & _SPECIAL:
        return None
    place = mounts.place(target)
    is_reader = flags & os.O_ACCMODE == os.O_RDONLY
    try:
        if is_reader:
            flags = _create_for_reader(place, flags, permissions)
            return late_names.retrying(lambda: _open_for_reading(place, flags), place)
        return late_names.retrying(lambda: _open_for_writing(place, flags, permissions, needs, supervised), place)
    except OSError as error:
        # A signal handler has interrupted our own work on this file. Reading and appending need no lock.
        only_adds = flags & os.O_APPEND and not flags & (os.O_TRUNC | os.O_EXCL)
        folder = entries.indexed_folder(target) if error.errno == errno.EDEADLK and (is_reader or only_adds) else None
        ledger = Copy(folder).read() if folder else None
        if not folder or not ledger:
            raise
        with Copy(folder).retiring():
            return Copy(folder).open(ledger, flags)


def close(descriptor: int, native: Callable[[], None]) -> None:
    """Publish the copy that it wrote, and only then end the locks that it stood for."""
    hooks = descriptors.close_hooks.get(descriptor)
    with streams.guards[descriptor]:
        copy = copy_behind(descriptor)
        writes = copy is not None and bool(descriptors.flags_of(descriptor) & os.O_ACCMODE)
        if copy and writes:
            writing.closing(copy, descriptor)
        streams.drop(descriptor)
        descriptors.on_copies.discard(descriptor)
        descriptors.close_hooks.pop(descriptor, None)
        try:
            native()
        except BaseException:
            descriptors.run_close_hooks(hooks or set())
            raise
    try:
        if copy and writes:
            writeback.closed(copy, may_defer=True)
    finally:
        descriptors.run_close_hooks(hooks or set())


def target_of(descriptor: int) -> str | None:
    """The real path of the file that it streams to, or whose copy it is on."""
    local = attempt(mounts.descriptor_path, descriptor) or ""
    staged = attaching.target_of(local)
    return staged[1] if staged else local if streams.names.get(descriptor) == local else None


def is_followed(descriptor: int) -> bool:
    """Whether its close may have to come here."""
    return bool(writing.watches) or descriptor in descriptors.close_hooks or descriptor in streams.names


def has_streams() -> bool:
    return streams.are_any()


def is_busy(target: str) -> bool:
    """Whether this host has bytes for the file that the mount may not show. It costs the mount nothing."""
    return bool(streams.of(target) or entries.indexed_folder(target) or writing.concerns(target))


def return_to_mount(descriptor: int) -> None:
    """mkstemp asks for read-write, whatever is to come. If the file is still untouched, stream it after all."""
    copy = copy_behind(descriptor)
    if not copy or system.fstat(descriptor).st_size or descriptors.appends(descriptor):
        return
    with copy.locked() as ledger:
        if not ledger or not ledger.target or (ledger.base and ledger.base.size):
            return
        if copy.is_shared(ledger, descriptor) or writing.may_be_inherited(copy):
            return
        attempt(transfer.clear_the_way, ledger.target)
        stream = attempt(system.open, ledger.target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, ledger.permissions)
        if stream is not None:
            descriptors.redirect(descriptor, stream)
            attempt(system.close, stream)  # rclone answers the close of an empty file's duplicate with an error
            streams.add(descriptor)
            copy.remove(ledger)


def catch_up(descriptor: int, target: str) -> None:
    """A lock was granted, and its holder must find what the last one wrote, which may be a new file."""
    copy = copy_behind(descriptor)
    if copy:
        with copy.locked() as ledger:
            if ledger and not copy.is_written_by_library() and not copy.is_current(ledger, thorough=True):
                if ledger.access == APPEND:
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
        return system.open(name, flags, permissions, dir_fd=dir_fd)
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
        if streams.of(target):
            takeover.finish_uploads(target)
        with attaching.existing(target) as found:
            if found:
                return found[0].open(found[1], flags)
        if flags & os.O_CREAT:
            return None
        descriptor = recovery.open_whole(target, flags)
    diverting.reading_threads[descriptor] = system.thread_id()
    return descriptor


def _open_if_undisturbed(target: Place, flags: int) -> int | None:
    """The records are read after the open, so that a move which starts in between is seen too."""
    try:
        descriptor = _open_as_given(target, flags)
    except FileNotFoundError:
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


def _open_for_writing(place: Place, flags: int, permissions: int, needs: Sequence[str], supervised: bool) -> int | None:
    certain = (*needs, *_needs_of(place, flags, bool(flags & (os.O_TRUNC | os.O_EXCL)), supervised))
    is_doubtful = flags & os.O_APPEND and flags & os.O_RDWR and not probe.known_to_work(place, *probe.IN_PLACE)
    if probe.known_to_work(place, *certain) and not is_doubtful and not is_busy(place):
        if not (records.may_touch(place, is_file=True) and records.touching(place)):
            try:
                return _open_stream(place, flags | os.O_NOFOLLOW, permissions)
            except OSError as error:
                may_be_refused = error.errno in probe.UNSUPPORTED and flags & os.O_TRUNC and not flags & os.O_EXCL
                if error.errno != errno.ELOOP and not (may_be_refused and probe.missing(place, "overwrite")):
                    raise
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
        system.lstat(target)  # raises; some mounts would hide the reason behind their refusal to update
    needed = dict.fromkeys((*needs, *_needs_of(target, flags, starts_empty, supervised)))
    if not probe.missing(target, *needed) and not _has_copy(target):
        if flags & os.O_TRUNC and found:
            transfer.clear_the_way(target)
        if flags & os.O_APPEND and flags & os.O_RDWR and supervised and probe.missing(target, *probe.IN_PLACE):
            flags = flags & ~os.O_ACCMODE | os.O_WRONLY  # HDFS would open it for reading only
        return _open_stream(target, flags, permissions)
    access = APPEND if flags & os.O_APPEND and not flags & os.O_TRUNC else STREAM if starts_empty else UPDATE
    with attaching.attach(target, flags, access, permissions) as (copy, ledger):
        if access == UPDATE and not copy.is_written(ledger):
            copy.start_changing(ledger, UPDATE)
        if flags & os.O_RDWR and access != APPEND and not supervised:
            copy.note_mapping(ledger)  # C code may do anything with it
        writing.register_with_keeper(copy, ledger)
        return copy.open(ledger, flags)


def _needs_of(target: str, flags: int, starts_empty: bool, supervised: bool) -> Sequence[str]:
    """What the mount must be able to do to take this open. Every mount takes a new file from start to end."""
    others = streams.of(target)
    both_append = flags & os.O_APPEND and not flags & os.O_TRUNC and all(map(descriptors.appends, others))
    if others and not both_append:
        return probe.LIKE_A_DISK  # two writers with a position each
    unseen = probe.IN_PLACE if flags & os.O_RDWR and not supervised else ()
    return ("append", *unseen) if flags & os.O_APPEND else unseen if starts_empty else probe.IN_PLACE


def _open_stream(target: Place, flags: int, permissions: int) -> int:
    descriptor = _open_as_given(target, flags, permissions)
    try:
        if not probe.known_to_work(target, *probe.LIKE_A_DISK):
            is_rclone = kinds.kind_of(target.mount).any_close_ends_upload
            if is_rclone and flags & os.O_TRUNC and system.fstat(descriptor).st_size:
                # It shows the old size until the first write, or until the handle is closed.
                stale, descriptor = descriptor, -1
                system.close(stale)
                system.truncate(target, 0)
                descriptor = _open_as_given(target, flags, permissions)
            streams.forget(descriptor)
            streams.add(descriptor)
        return descriptor
    except BaseException:
        attempt(system.close, descriptor)
        raise


def _has_copy(target: str) -> bool:
    with attaching.existing(target) as found:
        return bool(found)

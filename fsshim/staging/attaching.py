"""Finding a file's copy, or making one."""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import stat
from typing import Iterator

from .. import report
from ..errors import ignoring
from ..filesystem import deleting, descriptors, host, mounts, probe, versions
from ..pathnames import dirname
from ..publishing import recovery
from ..publishing import uploads as publishing
from . import diverting, entries, leftovers, pending
from .copies import Copy
from .entries import APPEND, STREAM, Record

# Logs that another host has added to, while handles here still append to the older copy: folder -> target.
_outdated: dict[str, str] = {}


def target_of(local: str) -> tuple[Copy, str | None] | None:
    """The copy that a local path is, and the real path that it stands for."""
    folder = entries.folder_holding(local)
    record = Copy(folder).read() if folder else None
    return (Copy(str(folder)), record.target) if record and not record.is_tree else None


@contextlib.contextmanager
def existing(target: str, raise_failure: bool = True) -> Iterator[tuple[Copy, Record] | None]:
    """Lock and yield the copy that is the present state of `target`, if there is one."""
    if raise_failure:
        pending.raise_failure(target)
    for outdated, its_target in list(_outdated.items()):
        if outdated not in pending.watches:
            _outdated.pop(outdated, None)
        elif its_target == target:
            pending.sync(Copy(outdated))
    folder = entries.indexed_folder(target)
    if folder:
        copy = Copy(folder)
        with copy.locked() as record:
            if record and record.target == target and _is_usable(copy, record):
                yield copy, record
                return
    yield None


@contextlib.contextmanager
def attach(target: str, flags: int, access: str, permissions: int = 0o666) -> Iterator[tuple[Copy, Record]]:
    """Lock and yield the copy of `target` for a writer, with the errors that open(2) would give for `flags`.

    With O_TRUNC nothing is fetched, and it is for the caller to truncate a copy that was there already.
    """
    recovery.settle(target, glance=bool(entries.indexed_folder(target)))
    leftovers.sweep_once()
    with host.exclusive(f"making a copy of {target} for {os.geteuid()}"):
        with existing(target) as found:
            if found:
                if flags & os.O_CREAT and flags & os.O_EXCL:
                    raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), target)
                copy, record = found
                copy.escalate(record, access)
                pending.watch(copy, record, writing=True)
                yield found
                return
        copy = Copy(entries.new_folder())
        with copy.locked():
            # A fetch must not meet a file that is half way through being replaced.
            with contextlib.nullcontext() if flags & (os.O_TRUNC | os.O_EXCL) else recovery.guard(target):
                record = _create(copy, target, flags, access, permissions)
            yield copy, record


def take_over(path: str, access: str = STREAM, expendable: bool = False) -> None:
    """Move this process's descriptors that write `path`, or files below it, onto copies."""
    for target, writers in descriptors.own_users(path).items():
        appends = all(map(descriptors.appends, writers))
        with attach(target, os.O_WRONLY, APPEND if appends and access == STREAM else access) as (copy, record):
            if expendable and not record.published_at:
                record.expendable = True
                copy.save(record)


def take_over_readers(path: str) -> None:
    """Likewise those that only read, where a file has to be closed before it can be deleted."""
    readers = descriptors.own_files_being_read(path)
    for target in readers if readers and deleting.needs_closing(path) else ():
        # If there is no room or no right, the delete fails and says why.
        with ignoring(), attach(target, os.O_WRONLY, STREAM) as (copy, record):
            diverting.readers(copy, record)


def finish_uploads(path: str) -> None:
    """Take over where a file exists only once it is closed. Until then it can be neither read nor moved."""
    if not probe.known_to_work(path, "read-while-writing") and descriptors.own_users(path):
        if probe.missing(path, "read-while-writing"):
            take_over(path)


def _is_usable(copy: Copy, record: Record) -> bool:
    """Deal with what a dead process left, and with a mount that has moved on."""
    if record.state or not record.is_mounted():
        return False
    if record.access != APPEND and pending.retire(copy, record):
        return False
    if copy.is_written_by_library() or copy.is_current(record):
        pending.watch(copy, record, writing=False)
        return True
    if copy.is_dirty(record):
        if record.access != APPEND and copy.is_written(record):
            return True  # its writer hears of the conflict when it publishes
        pending.publish(copy, record)
    copy.unindex(record)
    if not pending.retire(copy, record) and record.access == APPEND:
        _outdated[copy.folder] = str(record.target)
    return False


def _create(copy: Copy, target: str, flags: int, access: str, permissions: int) -> Record:
    base, created = _claim_name(target, flags, permissions)
    try:
        record = copy.create(target, access, base=base, permissions=permissions, expendable=bool(flags & os.O_TRUNC))
        posix.close(posix.open(copy.local(record), os.O_WRONLY | os.O_CREAT, permissions | 0o600))
        had_writers = bool(base) and not created and diverting.writers(copy, record)
        if base and not had_writers and not (flags & os.O_TRUNC and base.size):
            copy.fetch(record)
        if not created:
            diverting.readers(copy, record)
        copy.index(target)
    except BaseException as error:
        leftovers.discard(copy)
        if created:
            with ignoring():
                deleting.delete(target)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise entries.no_room(target) from error
        raise
    pending.watch(copy, record, writing=True).has_strangers = had_writers
    lacks = probe.missing(target, *probe.LIKE_A_DISK)
    if lacks:
        remark = f"{report.lacking(lacks)}; files that need it are written locally and then copied"
        report.fallback(mounts.mount_of(target).point, "staging", remark)
    return record


def _claim_name(target: str, flags: int, permissions: int) -> tuple[versions.Version | None, bool]:
    """Check the name as open(2) would. A new file appears at once, empty, where that can be overwritten."""
    if flags & os.O_CREAT and (flags & os.O_EXCL or not versions.version_of(target)):
        if len(probe.missing(target, "overwrite", "unlink", "replace")) < 3 or versions.version_of(target):
            try:
                posix.close(posix.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions))
                return versions.Version(0, None), True
            except FileExistsError:
                if flags & os.O_EXCL:
                    raise
        elif posix.access(dirname(target), os.W_OK):
            return None, False
    found = posix.stat(target)
    if stat.S_ISDIR(found.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), target)
    if not posix.access(target, os.W_OK):
        number = errno.EROFS if mounts.mount_of(target).read_only else errno.EACCES
        raise OSError(number, os.strerror(number), target)
    if found.st_size:  # an empty one may be a lock file, which nobody writes
        publishing.require_overwrite(target)
    return versions.Version(found.st_size, found.st_mtime_ns), False

"""Finding a file's copy, or making one."""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import stat
from typing import Iterator

from .. import report
from ..errors import attempt, ignoring
from ..filesystem import deleting, descriptors, host, lagging, mounts, probe, scratch, versions
from ..pathnames import dirname, is_within
from ..publishing import recovery, uploads
from . import diverting, entries, pending, streams, sweeping, syncing, watching
from .copies import WHOLE, Copy
from .entries import APPEND, STREAM, Ledger


def copy_behind(descriptor: int) -> Copy | None:
    local = attempt(mounts.descriptor_path, descriptor)
    folder = local and entries.folder_holding(local)
    return Copy(folder) if folder else None


def target_of(local: str) -> tuple[Copy, str | None] | None:
    """The copy that a local path is, and the real path that it stands for."""
    folder = entries.folder_holding(local)
    if not folder:
        return None
    watch = watching.watches.get(folder)
    ledger = attempt(Copy(folder).read) or (watch.ledger if watch else None)
    return (Copy(folder), ledger.target) if ledger and not ledger.is_tree else None


@contextlib.contextmanager
def existing(target: str, raise_failure: bool = True, only_adds: bool = False) -> Iterator[tuple[Copy, Ledger] | None]:
    """Lock and yield the copy that is the present state of `target`, if there is one."""
    if raise_failure:
        watching.check_deferred(target)
    shared = entries.indexed_folder(target)
    for folder in entries.folders_for(target) if watching.watches else ():
        # A log that another host has added to, while handles here still append to the older copy.
        if folder != shared and folder in watching.watches and watching.watches[folder].ledger.access == APPEND:
            pending.sync(Copy(folder))
    if shared:
        copy = Copy(shared)
        with copy.locked() as ledger:
            if ledger and ledger.target == target and _is_usable(copy, ledger, only_adds):
                yield copy, ledger
                return
    yield None


@contextlib.contextmanager
def attach(target: str, flags: int, access: str, permissions: int = 0o666) -> Iterator[tuple[Copy, Ledger]]:
    """Lock and yield the copy of `target` for a writer, with the errors that open(2) would give for `flags`.

    With O_TRUNC nothing is fetched, and it is for the caller to truncate a copy that was there already.
    """
    recovery.settle(target)
    sweeping.sweep_once()
    with host.exclusive(f"making a copy of {target} for {os.geteuid()}"):
        with existing(target, only_adds=access == APPEND and not flags & os.O_RDWR) as found:
            if found:
                if flags & os.O_CREAT and flags & os.O_EXCL:
                    raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), target)
                watching.watch(*found)
                yield found
                return
        copy = Copy(entries.new_folder())
        with copy.locked():
            # A fetch must not meet a file that is half way through being replaced.
            with contextlib.nullcontext() if flags & (os.O_TRUNC | os.O_EXCL) else recovery.guard(target):
                ledger = _create(copy, target, flags, access, permissions)
            yield copy, ledger


@contextlib.contextmanager
def all_of(*paths: str, below: bool = True) -> Iterator[list[tuple[Copy, Ledger]]]:
    """Lock and yield every copy in use, by any process of this user, of `paths` or, with `below`, of files in them."""

    def is_wanted(ledger: Ledger | None) -> bool:
        if not ledger or not ledger.target or ledger.is_tree or ledger.state:
            return False
        return any(is_within(ledger.target, path) for path in paths)

    if below:
        folders = [folder for root in scratch.existing_roots() for folder in entries.all_folders(root)]
    else:
        folders = [folder for path in paths for folder in entries.folders_for(path)]
    with contextlib.ExitStack() as stack:
        copies = [copy for copy in map(Copy, sorted(set(folders))) if is_wanted(copy.read())]
        locked = [(copy, stack.enter_context(copy.locked())) for copy in copies]
        yield [(copy, ledger) for copy, ledger in locked if ledger and is_wanted(ledger)]


def publish_all(copies: list[tuple[Copy, Ledger]]) -> None:
    """As they are now, unless a library is in the middle of one or its writer died there."""
    for copy, ledger in copies:
        watching.raise_failure(ledger.target)
        if not copy.is_written_by_library() and (copy.is_open(ledger) or copy.state(ledger) == WHOLE):
            copy.publish(ledger)


def bring_mount_up_to_date(path: str) -> None:
    """For code that reads `path`, or files below it, from the mount by means that no patch sees."""
    lagging.await_own(path)
    is_folder = mounts.is_folder(path)
    recovery.settle(path, inside=is_folder)
    finish_uploads(path)
    with all_of(path, below=is_folder) as copies:
        publish_all(copies)


def retarget(copy: Copy, ledger: Ledger, target: str | None) -> None:
    watching.failures.pop(str(ledger.target), None)
    watch = watching.watches.get(copy.folder)
    if watch:
        watch.ledger, watch.target, watch.has_deferred = ledger, target or watch.target, False
    copy.retarget(ledger, target)


def changing(copy: Copy, access: str) -> None:
    """A descriptor that may be one for appending is about to change the copy in place."""
    with copy.locked() as ledger:
        if ledger:
            copy.start_changing(ledger, access)


def mapping(copy: Copy) -> None:
    """It may be written through a mapping, which can outlast every file object."""
    with copy.locked() as ledger:
        if ledger:
            copy.note_mapping(ledger)
            watching.entrust(copy, ledger)


def take_over(path: str, access: str = STREAM, expendable: bool = False) -> None:
    """Move this process's descriptors that write `path`, or files below it, onto copies."""
    for target, writers in descriptors.own_users(path).items():
        appends = all(map(descriptors.appends, writers))
        with attach(target, os.O_WRONLY, APPEND if appends and access == STREAM else access) as (copy, ledger):
            if appends:
                diverting.appenders(copy, ledger)
            if descriptors.own_on_file(target):
                reason = "another process has moved it to a local copy, which this descriptor cannot follow"
                raise report.error(errno.ESTALE, reason, target)
            if expendable and not ledger.publish_seconds:
                ledger.expendable = True
                copy.save(ledger)


def take_over_readers(path: str, always: bool = False) -> None:
    """Likewise those that only read, where a file has to be closed before it can be deleted."""
    readers = descriptors.own_files_being_read(path)
    for target in readers if readers and (always or deleting.needs_closing(path)) else ():
        # If there is no room or no right, the delete fails and says why.
        with ignoring(), attach(target, os.O_WRONLY, STREAM) as (copy, ledger):
            diverting.readers(copy, ledger)
            watching.entrust(copy, ledger)


def finish_uploads(path: str) -> None:
    """Take over where a file exists only once it is closed. Until then it can be neither read nor moved."""
    if not probe.known(path, "read-while-writing") and descriptors.own_users(path):
        if probe.missing(path, "read-while-writing"):
            with ignoring(errno.EBUSY):  # a child writes it too, so the mount has its say
                take_over(path)


def _is_usable(copy: Copy, ledger: Ledger, only_adds: bool) -> bool:
    """Deal with what a dead process left, and with a mount that has moved on."""
    if ledger.state or not ledger.is_mounted() or not posix.access(copy.local(ledger), os.F_OK):
        return False
    if ledger.access != APPEND and copy.retire(ledger):
        return False
    if copy.is_written_by_library() or copy.is_current(ledger):
        return True
    if copy.is_dirty(ledger):
        if ledger.access != APPEND and copy.is_written(ledger):
            return True  # its writer hears of the conflict when it publishes
        if only_adds and ledger.access == APPEND and _has_grown(ledger):
            return True  # or loops on two hosts would set each other off at every row
        copy.publish(ledger)
    if not copy.retire(ledger):
        copy.unshare(str(ledger.target))
    return False


def _has_grown(ledger: Ledger) -> bool:
    now = versions.version_of(str(ledger.target))
    return bool(now and ledger.base and now.size > ledger.base.size)


def _create(copy: Copy, target: str, flags: int, access: str, permissions: int) -> Ledger:
    base, created = _claim_name(target, flags, permissions)
    try:
        ledger = copy.create(target, access, base=base, permissions=permissions, expendable=bool(flags & os.O_TRUNC))
        posix.close(posix.open(copy.local(ledger), os.O_WRONLY | os.O_CREAT, permissions | 0o600))
        posix.chmod(copy.local(ledger), stat.S_IMODE(posix.stat(copy.local(ledger)).st_mode) | 0o600)
        if not base or created or not diverting.writers(copy, ledger):
            if base and not (flags & os.O_TRUNC and base.size):
                syncing.fetch(copy, ledger, copy.local(ledger))
            else:
                copy.save(ledger)
            copy.index(target)
        watching.watch(copy, ledger)
        if not created:
            diverting.readers(copy, ledger)
    except BaseException as error:
        if not descriptors.own_users(copy.data):
            attempt(copy.remove)
        if created:
            attempt(deleting.delete, target)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise entries.no_room(target) from error
        raise
    lacks = [name for name in probe.LIKE_A_DISK if probe.known(target, name) is False]
    if lacks:
        remark = f"{report.lacking(lacks)}; files that need it are written locally and then copied"
        report.fallback(mounts.label(target), "staging", remark)
    return ledger


def _claim_name(target: str, flags: int, permissions: int) -> tuple[versions.Version | None, bool]:
    """Check the name as open(2) would. A new file appears at once, empty, where that can be overwritten."""
    streams.await_close(target)
    exists = versions.version_of(target) is not None
    if flags & os.O_CREAT and (flags & os.O_EXCL or not exists):
        if exists or uploads.can_overwrite(target):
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
    if not posix.access(target, os.W_OK, effective_ids=True):
        number = errno.EROFS if mounts.mount_of(target).read_only else errno.EACCES
        raise OSError(number, os.strerror(number), target)
    if found.st_size:  # an empty one may be a lock file, which nobody writes
        uploads.require_overwrite(target)
    return versions.Version(found.st_size, found.st_mtime_ns), False

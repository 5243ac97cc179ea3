"""rename(2), with its rules and errors, on mounts that refuse it."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from typing import Callable, Iterator

from ..base import report, system
from ..base.errors import attempt, is_failed_call, repeating, to_the_end
from ..base.pathnames import dirname, is_within, join
from ..copies import attaching, entries, takeover
from ..files import streams
from ..filesystem import (
    deleted_open,
    deleting,
    descriptors,
    headroom,
    hidden,
    host,
    kinds,
    late_names,
    mounts,
    probe,
    scratch,
    versions,
)
from ..publish import records, recovery, steps
from ..publish.records import FILE, FOLDER, LINK, Step
from . import opening, removing

_BUSY_SECONDS = 5.0
_OTHER_USER_SECONDS = 1.0
_SMALL = 16 << 20


class _Unsupported(Exception):
    """The mount's refusal, and the missing capabilities that explain it."""

    def __init__(self, refusal: OSError, lacks: list[str]) -> None:
        self.refusal, self.lacks = refusal, lacks


class _Open(Exception):
    """The mount can rename, but not while this target, or a file in this source, is open."""


def rename(source: str, target: str, native: Callable[[], None] | None = None, replace: bool = True) -> None:
    """Rename one real path to another. Without `replace`, an existing target gives EEXIST."""
    native = native or functools.partial(system.rename, source, target)
    if not replace:
        with host.exclusive(f"renaming to {target}"):
            recovery.settle(target, fresh=True)
            if versions.version_of(target):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), source, None, target)
            return rename(source, target, native)
    deleted_open.sweep(target)
    try:
        with headroom.for_moving_files():
            late_names.retrying(lambda: _rename_once(source, target, native), source, target)
    except OSError as error:
        if error.errno != errno.EMFILE or not _can_do_without_us(source, target):
            raise
        native()  # which needs no descriptor
        streams.follow(source, target)
    late_names.renamed(source, target)
    deleted_open.follow(source, target)


def _rename_once(source: str, target: str, native: Callable[[], None]) -> None:
    if _is_plain(source, target):
        try:
            native()
            return streams.follow(source, target)
        except OSError as error:
            if error.errno not in (*probe.UNSUPPORTED, *deleted_open.BUSY, errno.ENOTEMPTY):
                raise
            native = repeating(error, native)
    exact_source, exact_target = (mounts.place(path).exact(follow=False) for path in (source, target))
    if not exact_source or not exact_target:
        return native()
    _rename(exact_source, exact_target, native)
    streams.follow(exact_source, exact_target)


def _is_plain(source: str, target: str) -> bool:
    """Whether nothing of ours is involved, and the mount either does it or says that it cannot."""
    if probe.known(target, "rename") is False or mounts.assumptions(target) or descriptors.own_users(source):
        return False
    if deleted_open.must_step_aside(target, "replace-open"):
        return False
    if any(opening.is_busy(path) or entries.folders_for(path) or records.touching(path) for path in (source, target)):
        return False
    return (probe.known_to_work(target, *probe.RENAMING) and not entries.are_any()) or not mounts.is_folder(source)


def _can_do_without_us(source: str, target: str) -> bool:
    if any(probe.known(target, capability) is False for capability in _needed(source, target)):
        return False
    # A copy would stay behind. Each is a folder, and most disks count those in their parent's links.
    copies = attempt(lambda: system.stat(join(scratch.root(), entries.FOLDER)))
    return not copies or copies.st_nlink == 2


def _rename(source: str, target: str, native: Callable[[], None]) -> None:
    if mounts.mount_of(dirname(source)).id != mounts.mount_of(dirname(target)).id:
        takeover.bring_mount_up_to_date(source)
        return native()
    is_folder = mounts.is_folder(source)
    recovery.settle(source, inside=is_folder)
    recovery.settle(target)
    takeover.finish_uploads(source)
    if streams.of(target):
        takeover.take_over(target)
    try:
        _rename_if_supported(source, target, is_folder, native)
    except _Unsupported as unsupported:
        error, lacks = unsupported.refusal, unsupported.lacks
    else:
        return
    if probe.missing(source, "unlink"):
        try:
            if mounts.assumptions(target) or is_folder:
                raise error
            return native()  # for the mount's own error
        except OSError as refusal:
            advice = f"{mounts.label(target)} can neither rename nor delete; write to the final name instead"
            raise report.explained(refusal, advice) if refusal.errno else refusal from None
    report.fallback(mounts.label(target), "rename", f"{report.lacking(lacks)}; copying and deleting instead")
    copies = bool(probe.missing(target, "rename")) or "rename-directory" in lacks
    for path in (source, target) if copies else ():
        takeover.take_over(path)
        takeover.take_over_readers(path)
    _with_copies(source, target, is_folder, lambda: _move(source, target, copies))


def _rename_if_supported(source: str, target: str, is_folder: bool, native: Callable[[], None]) -> None:
    for waited in system.attempts():
        try:
            with contextlib.suppress(_Open):
                return _with_copies(source, target, is_folder, lambda: _rename_natively(source, target, native))
            return _with_copies(source, target, is_folder, lambda: _move(source, target, False, piecemeal=True))
        except OSError as error:
            is_late = waited > _BUSY_SECONDS
            if error.errno not in deleted_open.BUSY or is_late or not _may_be_in_use(source, target, error):
                raise
        if waited or not removing.move_off(source) | removing.move_off(target):
            remark = "refuses a rename while the file is open elsewhere; trying again for a few seconds"
            report.fallback(mounts.label(target), "busy rename", remark)


def _with_copies(source: str, target: str, is_folder: bool, move: Callable[[], None]) -> None:
    """Publish what is pending under the old name, move it, and let open handles follow."""
    with attaching.all_of(source, target, below=is_folder) as copies:
        moving = [(copy, ledger) for copy, ledger in copies if is_within(str(ledger.target), source)]
        attaching.publish_all(moving)
        names = [target + str(ledger.target)[len(source) :] for _, ledger in moving]
        current = [copy.is_current(ledger) for copy, ledger in moving]

        def follow() -> None:
            for copy, ledger in copies:
                if (copy, ledger) not in moving and ledger.target:
                    attaching.retarget(copy, ledger, None)
            for (copy, ledger), name, was_current in zip(moving, names, current):
                now = versions.version_of(name)
                if was_current and now and now.mtime_ns is not None:
                    ledger.note_time_on_mount(now.mtime_ns)
                if copy.read():
                    attaching.retarget(copy, ledger, name)

        try:
            move()
        except BaseException as error:  # an interruption may have come after the move
            if copies and not isinstance(error, _Unsupported) and not is_failed_call(error):
                attempt(recovery.settle, source, fresh=True)
                if not versions.version_of(source):
                    follow()
            raise
        if source != target:
            to_the_end(follow)


def _rename_natively(source: str, target: str, native: Callable[[], None]) -> None:
    # Folders go wrong without an error: HDFS moves one into its target, and rclone can lose its files.
    if mounts.assumptions(target) or mounts.is_folder(source) or probe.known(target, "rename") is False:
        lacks = probe.missing(target, *_needed(source, target))
        if lacks:
            system.lstat(source)
            raise _Unsupported(OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP), source, None, target), lacks)
    if deleted_open.must_step_aside(target, "replace-open"):
        raise _Open
    try:
        return deleting.rename(source, target, native)
    except OSError as error:
        if error.errno in probe.UNSUPPORTED and (lacks := probe.missing(target, *_needed(source, target))):
            raise _Unsupported(error, lacks) from None
        if deleted_open.explains(error, target, "replace-open"):
            raise _Open from None
        if error.errno in deleted_open.BUSY and mounts.is_folder(source) and _has_open_files(source):
            raise _Open from None
        names = hidden.names_in(target) if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else []
        if not names or not all(map(hidden.is_hidden, names)) or not _check_rules(source, target):
            raise
    hidden.remove_folder(target)
    native()


def _has_open_files(folder: str) -> bool:
    """As the reason why SMB does not rename it."""
    return kinds.has(folder, kinds.Quirk.DELETE_PINS_OPEN_FILE) and any(descriptors.users(folder))


def _may_be_in_use(source: str, target: str, error: OSError) -> bool:
    """As opposed to a real lack of permission."""
    if not all(system.access(dirname(path), os.W_OK | os.X_OK) for path in (source, target)):
        return False
    if mounts.is_folder(source):
        return error.errno == errno.EBUSY and late_names.was_emptied(source) and mounts.mount_of(source).point != source
    return probe.ask(target, ["replace"])["replace"].works is True


def _needed(source: str, target: str) -> list[str]:
    needed = ["rename", "rename-directory"] if mounts.is_folder(source) else ["rename"]
    return [*needed, "replace"] if versions.version_of(target) else needed


def _await_other_users(source: str) -> None:
    """A descriptor that was not taken over cannot follow a copy, and its writes would vanish with the original."""
    for _ in system.attempts(_OTHER_USER_SECONDS):
        users = [user for user, writes in descriptors.other_users(source) if writes or deleting.needs_closing(source)]
        if descriptors.own_users(source) or (
            descriptors.own_files_being_read(source) and deleting.needs_closing(source)
        ):
            users.append(str(os.getpid()))
        if not users:
            return
    raise report.error(errno.EBUSY, f"process {users[0]} has it open, so it cannot be moved by copying", source)


def _move(source: str, target: str, copies: bool, piecemeal: bool = False) -> None:
    with recovery.publish_lock(source, target):
        if not _check_rules(source, target):
            return
        wait = functools.partial(_await_other_users, source)
        # The search is repeated after the copy. This one only spares an old target, or a long copy that is undone.
        if copies and (
            versions.version_of(target) or mounts.is_folder(source) or system.lstat(source).st_size > _SMALL
        ):
            wait()
        if not mounts.is_folder(source):
            streams.await_close(source)
            steps.move(
                [_step(source, target, system.lstat(source), versions.version_of(target))], [source, target], wait
            )
        elif piecemeal or probe.missing(target, "rename", "rename-directory"):
            top = Step(FOLDER, source, target, None, versions.version_of(target))
            steps.move([top, *_steps_below(source, target)], [source, target], wait)
        else:
            hidden.remove_folder(target)  # it is empty
            system.rename(source, target)


def _check_rules(source: str, target: str) -> bool:
    """Raise what rename(2) would, and return whether there is anything to do."""
    found = system.lstat(source)
    existing = system.lstat(target) if versions.version_of(target) else None
    is_folder = stat.S_ISDIR(found.st_mode)
    if source == target:
        return False
    number = None
    if is_within(target, source):
        number = errno.EINVAL
    elif mounts.mount_of(source).point == source:
        number = errno.EBUSY
    elif existing and is_folder != stat.S_ISDIR(existing.st_mode) and not is_within(source, target):
        number = errno.ENOTDIR if is_folder else errno.EISDIR
    elif existing and stat.S_ISDIR(existing.st_mode) and not all(map(hidden.is_hidden, system.listdir(target))):
        number = errno.ENOTEMPTY
    elif not all(system.access(dirname(path), os.W_OK) for path in (source, target)):
        number = errno.EROFS if mounts.mount_of(target).read_only else errno.EACCES
    if number:
        raise OSError(number, os.strerror(number), source, None, target)
    return True


def _steps_below(source: str, target: str) -> Iterator[Step]:
    found = list(_entries_below(source))
    steps.side_by_side(lambda entry: entry.stat(follow_symlinks=False), found)  # each entry remembers it
    for entry in found:
        destination = target + entry.path[len(source) :]
        if entry.is_dir(follow_symlinks=False):
            yield Step(FOLDER, entry.path, destination)
        else:
            yield _step(entry.path, destination, entry.stat(follow_symlinks=False), None)


def _entries_below(folder: str) -> Iterator[os.DirEntry[str]]:
    found = list(system.scandir(folder))
    if any(entry.name == hidden.WORK_FOLDER for entry in found) and recovery.settle(folder, fresh=True, inside=True):
        found = list(system.scandir(folder))
    for entry in found:
        if not hidden.is_hidden(entry.name):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _entries_below(entry.path)


def _step(source: str, target: str, found: os.stat_result, old: versions.Version | None) -> Step:
    if not stat.S_ISREG(found.st_mode) and not stat.S_ISLNK(found.st_mode):
        raise report.error(errno.EOPNOTSUPP, "only files, links and folders can be moved by copying", source)
    kind = LINK if stat.S_ISLNK(found.st_mode) else FILE
    return Step(kind, source, target, versions.Version(found.st_size, found.st_mtime_ns), old)

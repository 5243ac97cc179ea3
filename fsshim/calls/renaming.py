"""rename(2), with its rules and errors, on mounts that refuse it."""

from __future__ import annotations

import errno
import functools
import os
import posix
import stat
import time
from typing import Callable, Iterator

from .. import report, runtime
from ..filesystem import deleting, descriptors, hidden, mounts, probe, versions
from ..pathnames import dirname, is_within
from ..publishing import recovery, steps
from ..publishing.records import FILE, FOLDER, LINK, Step
from ..staging import attaching, streams
from . import view

_BUSY = (errno.EACCES, errno.EBUSY, errno.ETXTBSY)
_BUSY_SECONDS = 5.0
_OTHER_USER_SECONDS = 1.0


def rename(source: str, target: str, native: Callable[[], None] | None = None) -> None:
    """Rename one real path to another. `native` makes the same call in the caller's own words."""
    native = native or (lambda: posix.rename(source, target))
    if mounts.mount_of(dirname(source)).id != mounts.mount_of(dirname(target)).id:
        view.bring_mount_up_to_date(source)
        return native()
    recovery.settle(source, inside=True)
    recovery.settle(target)
    attaching.finish_uploads(source)
    if streams.of(target):
        attaching.take_over(target)
    try:
        _with_copies(source, target, lambda: _rename_natively(source, target, native))
    except OSError as error:
        lacks = _cause(source, target, error)
        if not lacks:
            raise
        mount = mounts.mount_of(target).point
        if probe.missing(source, "unlink"):
            report.explained(error, f"{mount} can neither rename nor delete; write to the final name instead")
            raise
        report.fallback(mount, "rename", f"{report.lacking(lacks)}; copying and deleting instead")
        copies = bool(probe.missing(target, "rename")) or "rename-directory" in lacks
        for path in (source, target) if copies else ():
            attaching.take_over(path)
            attaching.take_over_readers(path)
        _with_copies(source, target, lambda: _move(source, target, copies))
    streams.follow(source, target)


def _with_copies(source: str, target: str, move: Callable[[], None]) -> None:
    """Publish what is pending under the old name, move it, and let open handles follow."""
    with view.locked_copies(source, target) as copies:
        moving = [(copy, record) for copy, record in copies if is_within(str(record.target), source)]
        view.publish_all(moving)
        current = [copy.is_current(record) for copy, record in moving]
        move()
        if source == target:
            return
        for copy, record in copies:
            if (copy, record) not in moving:
                view.retarget(copy, record, None)
        for (copy, record), was_current in zip(moving, current):
            name = target + str(record.target)[len(source) :]
            now = versions.version_of(name)
            if was_current and record.base and now:
                record.base = record.base._replace(mtime_ns=now.mtime_ns)
            view.retarget(copy, record, name)


def _rename_natively(source: str, target: str, native: Callable[[], None]) -> None:
    # Folders go wrong without an error: HDFS moves one into its target, and rclone can lose its files.
    ask_first = mounts.assumptions(target) or mounts.is_folder(source) or mounts.is_folder(target)
    if ask_first and probe.missing(target, *_needed(source, target)):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP), source, None, target)
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return native()
        except OSError as error:
            if error.errno not in _BUSY or time.monotonic() > deadline or not _may_be_in_use(source, target):
                raise
        remark = "refuses a rename while the file is open elsewhere; trying again for a few seconds"
        report.fallback(mounts.mount_of(target).point, "busy rename", remark)
        runtime.sleep(0.05)


def _may_be_in_use(source: str, target: str) -> bool:
    """As opposed to a real lack of permission."""
    writable = all(posix.access(dirname(path), os.W_OK | os.X_OK) for path in (source, target))
    return writable and not mounts.is_folder(source) and probe.ask(target, ["replace"])["replace"].works is True


def _cause(source: str, target: str, error: OSError) -> list[str]:
    """The missing capabilities that explain a failed rename, if any do."""
    if error.errno not in probe.UNSUPPORTED or "fsshim:" in str(error):
        return []
    return probe.missing(target, *_needed(source, target))


def _needed(source: str, target: str) -> list[str]:
    needed = ["rename", "rename-directory"] if mounts.is_folder(source) else ["rename"]
    return [*needed, "replace"] if versions.version_of(target) else needed


def _await_other_users(source: str) -> None:
    """A descriptor that was not taken over cannot follow a copy, and its writes would vanish with the original."""
    deadline = time.monotonic() + _OTHER_USER_SECONDS
    while True:
        users = [user for user, writes in descriptors.other_users(source) if writes or deleting.needs_closing(source)]
        if descriptors.own_users(source) or (
            descriptors.own_files_being_read(source) and deleting.needs_closing(source)
        ):
            users.append(str(os.getpid()))
        if not users:
            return
        if time.monotonic() > deadline:
            raise report.error(errno.EBUSY, f"process {users[0]} has it open, so it cannot be moved by copying", source)
        runtime.sleep(0.01)


def _move(source: str, target: str, copies: bool) -> None:
    with recovery.guard(source, target):
        if not _check_rules(source, target):
            return
        wait = functools.partial(_await_other_users, source)
        if copies:
            wait()
        if not mounts.is_folder(source):
            steps.move(
                [_step(source, target, posix.lstat(source), versions.version_of(target))], [source, target], wait
            )
        elif probe.missing(target, "rename", "rename-directory"):
            top = Step(FOLDER, source, target, None, versions.version_of(target))
            steps.move([top, *_steps_below(source, target)], [source, target], wait)
        else:
            hidden.remove_folder(target)  # it is empty
            posix.rename(source, target)


def _check_rules(source: str, target: str) -> bool:
    """Raise what rename(2) would, and return whether there is anything to do."""
    found = posix.lstat(source)
    existing = posix.lstat(target) if versions.version_of(target) else None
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
    elif existing and stat.S_ISDIR(existing.st_mode) and not all(map(hidden.is_hidden, posix.listdir(target))):
        number = errno.ENOTEMPTY
    elif not all(posix.access(dirname(path), os.W_OK) for path in (source, target)):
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
    found = list(posix.scandir(folder))
    if any(entry.name == hidden.WORK_FOLDER for entry in found) and recovery.settle(folder, inside=True):
        found = list(posix.scandir(folder))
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

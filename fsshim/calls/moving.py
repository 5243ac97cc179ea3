"""Moving a file or a tree in steps, where one rename will not do."""

from __future__ import annotations

import errno
import functools
import os
import stat
from typing import Iterator

from ..base import report, system
from ..base.pathnames import dirname, is_within
from ..files import streams
from ..filesystem import deleting, descriptors, hidden, mounts, probe, versions
from ..publish import recovery, steps
from ..publish.records import FILE, FOLDER, LINK, Step

_OTHER_USER_SECONDS = 1.0
_SMALL = 16 << 20


def move(source: str, target: str, copies: bool, piecemeal: bool = False) -> None:
    """`copies`: its files cannot be renamed either. `piecemeal`: a folder has to go file by file in any case."""
    with recovery.publish_lock(source, target):
        if not check_rules(source, target):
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


def check_rules(source: str, target: str) -> bool:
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

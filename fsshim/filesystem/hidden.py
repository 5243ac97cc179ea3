"""The files and folders that fsshim keeps on a mount while it works."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import stat
from typing import Callable, Iterator

from ..base import report, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, join
from . import deleted_open, deleting, host, kinds, late_names, mounts, probe, scratch

WORK_FOLDER = mounts.HIDDEN_PREFIX
LOCK_PREFIX = mounts.HIDDEN_PREFIX + "-lock-"


def is_hidden(name: str) -> bool:
    return (
        name == WORK_FOLDER
        or name.startswith((LOCK_PREFIX, mounts.PROBE_PREFIX))
        or deleted_open.is_leftover_name(name)
    )


def visible_below(path: str, follow: bool = True) -> Iterator[tuple[str, os.stat_result]]:
    """`path` and the user's files below it, folders first. If links are followed, dangling ones are left out."""
    try:
        found = system.stat(path, follow_symlinks=follow)
    except FileNotFoundError:
        return
    yield path, found
    for child in sorted(system.listdir(path)) if stat.S_ISDIR(found.st_mode) else ():
        if not is_hidden(child):
            yield from visible_below(join(path, child), follow)


def name_for(target: str) -> str:
    """A fresh name for work on `target`. Where nothing can be deleted, each target reuses one."""
    if probe.missing(target, "unlink"):
        return host.digest(basename(target))[:16]
    return host.new_token()


def write(path: str, writer: Callable[[], None]) -> None:
    """Run `writer`, which creates `path` in a work folder that other processes remove when it is empty."""
    folder = dirname(path)
    # rclone makes the real file only when it uploads, and calls a folder that has gone by then an I/O error.
    retries = {errno.EIO: 3} if kinds.has(path, kinds.Quirk.EIO_FOR_MISSING_FOLDER) else {}
    retries.update(dict.fromkeys((errno.ENOENT, errno.EACCES, errno.EPERM), 20))
    for tries in itertools.count():
        try:
            try:
                make_shared_folder(folder)
            except FileExistsError:
                if not stat.S_ISDIR(system.lstat(folder).st_mode):
                    raise report.error(errno.ENOTDIR, f"{folder} is a link or a file; remove it", folder) from None
            return writer()
        except OSError as error:
            if tries >= retries.get(error.errno or 0, 0) or not system.access(dirname(folder), os.W_OK):
                raise
            system.sleep(0.005)


def discard(path: str) -> None:
    """Delete a work file, and its folder if that is now empty. An empty file means nothing to any reader."""
    if probe.missing(path, "unlink"):
        system.close(system.open(path, os.O_WRONLY | os.O_TRUNC))
        return
    with contextlib.suppress(FileNotFoundError):
        deleting.delete(path)
    tidy(dirname(path))


def tidy(folder: str) -> None:
    for pause in (0.005, 0.05, 0.25, None):
        try:
            return system.rmdir(folder)
        except OSError as error:
            if error.errno is None:
                raise
            # Until it hears of the last close, libfuse keeps a deleted file under another name, and rclone
            # puts off a rename that its listings already show.
            in_use = error.errno != errno.ENOTEMPTY or any(not n.startswith(".fuse_hidden") for n in names_in(folder))
            if in_use or not pause:
                return None
            system.sleep(pause)


def names_in(folder: str) -> list[str]:
    return attempt(system.listdir, folder) or []


def make_shared_folder(path: str) -> None:
    """Whoever may write the parent must be able to join a lock in it, or clear a dead one."""
    scratch.mkdir(path, 0o777)
    permissions = _permissions_of(dirname(path), int(system.now() / 60))
    if permissions & 0o022:
        with ignoring():
            system.chmod(path, permissions & ~stat.S_ISVTX if LOCK_PREFIX in basename(path) else permissions)


def remove_folder(folder: str) -> None:
    """rmdir, for which neither a lock nor a deleted file that is still open is an obstacle, as on a disk."""
    try:
        return system.rmdir(folder)
    except OSError as error:
        names = names_in(folder) if error.errno else []
        if not names or not all(is_hidden(name) or _is_being_deleted(folder, name) for name in names):
            raise
    for name in filter(is_hidden, names):
        path = join(folder, name)
        if not deleted_open.is_leftover_name(name):
            remove_tree(path, files_too=name != WORK_FOLDER)
        elif not deleted_open.clear(path) and name.startswith(deleted_open.PREFIX):
            attempt(deleted_open.move_up, path)
    try:
        system.rmdir(folder)
    except OSError as error:
        if error.errno == errno.ENOENT:  # in a bucket, it went with its last object
            return None
        names = names_in(folder) if error.errno else []
        if not names or not all(
            deleted_open.is_leftover_name(name) or _is_being_deleted(folder, name) for name in names
        ):
            raise
        deleted_open.set_aside(folder)


def _is_being_deleted(folder: str, name: str) -> bool:
    """While another host has a deleted file open, SMB lists it and lets nobody else open it."""
    if deleted_open.is_smb(folder) and late_names.was_emptied(folder):
        with ignoring():
            try:
                system.close(system.open(join(folder, name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
            except FileNotFoundError:
                return not late_names.await_own(join(folder, name))
    return False


def remove_tree(folder: str, files_too: bool) -> None:
    with ignoring():
        if files_too and stat.S_ISDIR(system.lstat(folder).st_mode):
            for entry in list(system.scandir(folder)):
                remove_tree(entry.path, True) if entry.is_dir(follow_symlinks=False) else system.unlink(entry.path)
        system.rmdir(folder)


@functools.lru_cache(maxsize=64)
def _permissions_of(folder: str, minute: int) -> int:
    return stat.S_IMODE(system.stat(folder).st_mode)

"""The files and folders that fsshim keeps on a mount while it works."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import stat
from typing import Callable, Iterator

from ..base import report, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, join
from . import deleted_open, deleting, host, kinds, late_names, mounts, probe, scratch, unfinished

WORK_FOLDER = mounts.HIDDEN_PREFIX
LOCK_PREFIX = mounts.HIDDEN_PREFIX + "-lock-"
# In a work folder: records, and spares with their host, the token of their publish, and a number.
RECORD_SUFFIX = ".json"
SPARE = re.compile(r"v1\.\w+\.(?P<token>\w+)\.\d+\.part")
_RECORD = re.compile(rf"[0-9a-f]{{16}}\{RECORD_SUFFIX}")
_LATE_SECONDS = 0.3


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
    passing = [errno.ENOENT, errno.EACCES, errno.EPERM]
    if kinds.has(path, kinds.Quirk.EIO_FOR_MISSING_FOLDER):
        passing.append(errno.EIO)
    for tries, _ in enumerate(system.attempts(longest_pause=0.01)):
        try:
            try:
                make_shared_folder(folder)
            except FileExistsError:
                if not stat.S_ISDIR(system.lstat(folder).st_mode):
                    raise report.error(errno.ENOTDIR, f"{folder} is a link or a file; remove it", folder) from None
            return writer()
        except OSError as error:
            # EIO and EPERM may come after a whole upload, or a wait.
            most = 3 if error.errno in (errno.EIO, errno.EPERM) else 20
            if error.errno not in passing or tries >= most or not system.access(dirname(folder), os.W_OK):
                raise


def discard(path: str) -> None:
    """Delete a work file, and its folder if that is now empty. An empty file means nothing to any reader."""
    if probe.missing(path, "unlink"):
        return _empty(path)
    with contextlib.suppress(FileNotFoundError):
        deleting.delete(path)
    tidy(dirname(path))


def _empty(path: str) -> None:
    for waited in system.attempts():
        try:
            return unfinished.with_file(path, os.O_WRONLY | os.O_TRUNC, 0, lambda file: unfinished.finish(file, path))
        except PermissionError:  # another process may be looking at the record
            if waited > _LATE_SECONDS or not kinds.has(path, kinds.Quirk.READER_BLOCKS_OVERWRITE):
                raise


def tidy(folder: str) -> None:
    """Remove a work folder, unless it is in use."""

    def is_settled() -> bool:
        # Until it hears of the last close, libfuse keeps a deleted file under another name, and rclone
        # puts off a rename that its listings already show.
        with ignoring():
            with ignoring(errno.ENOTEMPTY):
                system.rmdir(folder)
                return True
            return any(not name.startswith(".fuse_hidden") for name in names_in(folder))
        return True

    system.wait_until(is_settled, _LATE_SECONDS, longest_pause=0.1)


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
        if name == WORK_FOLDER:
            _remove_abandoned_work(path)
        elif not deleted_open.is_leftover_name(name):
            remove_tree(path)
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


def _remove_abandoned_work(folder: str) -> None:
    """A spare stays while its writer lives, or beside a record that could not be finished: it may be the only copy."""
    names = names_in(folder) if mounts.is_folder(folder) else []
    spares = {name: spare["token"] for name in names if (spare := SPARE.fullmatch(name))}
    records = [name for name in names if _RECORD.fullmatch(name)]
    found = (attempt(system.lstat, join(folder, name)) for name in records)
    if not spares or not (any(map(host.is_held, spares.values())) or any(each and each.st_size for each in found)):
        for name in (*spares, *records):
            attempt(deleting.unlink, join(folder, name))
        tidy(folder)


def _is_being_deleted(folder: str, name: str) -> bool:
    """While another host has a deleted file open, SMB lists it and lets nobody else open it."""
    if kinds.has(folder, kinds.Quirk.DELETE_PINS_OPEN_FILE) and late_names.was_emptied(folder):
        with ignoring():
            try:
                system.close(system.open(join(folder, name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
            except FileNotFoundError:
                return not late_names.await_own(join(folder, name))
    return False


def remove_tree(folder: str) -> None:
    """As far as that is allowed. A link is not followed."""
    with ignoring():
        if stat.S_ISDIR(system.lstat(folder).st_mode):
            for entry in list(system.scandir(folder)):
                remove_tree(entry.path) if entry.is_dir(follow_symlinks=False) else attempt(deleting.unlink, entry.path)
        system.rmdir(folder)


@functools.lru_cache(maxsize=64)
def _permissions_of(folder: str, minute: int) -> int:
    return stat.S_IMODE(system.stat(folder).st_mode)

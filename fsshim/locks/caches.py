"""Getting past a client's caches, since other hosts change lock folders and the files that locks guard."""

from __future__ import annotations

import errno
import os

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname, join
from ..filesystem import descriptors, hidden, host, kinds, mounts, unfinished
from ..filesystem.quirks import Quirk
from . import choice

# A file that is made and deleted again, to renew its folder's listing.
LOOK_PREFIX = "look."
_NAMES_PER_REQUEST = 5000
_CANNOT_WRITE = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS)

_large_folders: set[str] = set()


def renew_file(path: str, family: str) -> None:
    """A lock has been granted, and its last holder may be on another host."""
    folder = dirname(path)
    if kinds.has(path, Quirk.LISTING_RENEWS_FILES) and family != choice.PUBLISH and folder not in _large_folders:
        # That covers the files beside the lock, which it usually guards.
        if len(attempt(system.listdir, folder) or ()) > _NAMES_PER_REQUEST:
            _large_folders.add(folder)
    elif kinds.has(path, Quirk.READ_RENEWS_FILE) and family != choice.PUBLISH:
        # filelock, iopath and the Hugging Face hub guard NAME with NAME.lock.
        path = path[: -len(".lock")] if path.endswith(".lock") else path
        # A close would end this process's fcntl locks on the file.
        if not descriptors.own_on_file(path) and not descriptors.own_on_file(path, writers=False):
            attempt(unfinished.with_file, path, os.O_RDONLY | os.O_NONBLOCK, 0, lambda file: system.read(file, 1))
    if not mounts.mount_of(path).local:
        mounts.refresh(path)


def can_renew_listing(folder: str) -> bool:
    """False too where listings are fresh anyway."""
    return kinds.has(folder, Quirk.CHANGE_RENEWS_LISTING) or choice.renews_listing_by_merging(dirname(folder))


def list_afresh(folder: str, has_just_changed: bool = False) -> list[str]:
    """Where `can_renew_listing`. Only for a folder of our own: on rclone it becomes another inode."""
    if not kinds.has(folder, Quirk.CHANGE_RENEWS_LISTING):
        with ignoring(*_CANNOT_WRITE):
            _merge_an_empty_folder_into(folder)
    elif not has_just_changed:
        with ignoring(*_CANNOT_WRITE):
            path = join(folder, LOOK_PREFIX + host.identity())
            system.close(system.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
            system.unlink(path)
    return system.listdir(folder)


def _merge_an_empty_folder_into(folder: str) -> None:
    system.lstat(folder)  # or the rename would make it
    empty = join(dirname(folder), hidden.LOCK_PREFIX + host.new_token())
    try:
        system.mkdir(empty)
        system.rename(empty, folder)
    except BaseException:
        attempt(system.rmdir, empty)
        raise


def is_still_there(path: str) -> bool:
    """s3fs adds every file that it remembers to a listing. An open makes it ask the store."""
    with ignoring(errno.ENOENT, errno.ESTALE):
        with ignoring(errno.EACCES, errno.EPERM):
            system.close(system.open(path, os.O_RDONLY))
        return True
    return False

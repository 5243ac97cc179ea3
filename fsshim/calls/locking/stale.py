"""On gcsfuse a descriptor stands for one version of its file, and fails once another host has written the next."""

from __future__ import annotations

import errno
import os

from ...base import system
from ...base.errors import attempt, ignoring
from ...base.pathnames import dirname
from ...filesystem import descriptors, kinds


def before_locking(descriptor: int, path: str) -> None:
    """Hosts race to create or truncate an empty lock file, and the loser would hear of it when it closes."""
    if _is_affected(path) and descriptors.flags_of(descriptor) & os.O_ACCMODE and _is_empty(descriptor):
        if not _upload(descriptor):
            system.listdir(dirname(path))  # which renews gcsfuse's cache
            _reopen(descriptor, path)


def after_locking(descriptor: int, path: str) -> bool:
    """Return whether it was moved to the version that the last holder wrote."""
    newest = attempt(system.stat, path) if _is_affected(path) else None
    if not newest or newest.st_ino == getattr(attempt(system.fstat, descriptor), "st_ino", None):
        return False
    _upload(descriptor)
    _reopen(descriptor, path)
    return True


def _is_affected(path: str) -> bool:
    return kinds.has(path, kinds.Quirk.DESCRIPTORS_GO_STALE)


def _is_empty(descriptor: int) -> bool:
    found = attempt(system.fstat, descriptor)
    return found is not None and not found.st_size


def _upload(descriptor: int) -> bool:
    """False if another host came first. If that costs any data, it raises."""
    with ignoring(errno.ESTALE if _is_empty(descriptor) else 0):
        system.close(system.dup(descriptor))
        return True
    return False


def _reopen(descriptor: int, path: str) -> None:
    newer = system.open(path, descriptors.flags_of(descriptor))
    try:
        system.lseek(newer, system.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        descriptors.redirect(descriptor, newer)
    finally:
        system.close(newer)

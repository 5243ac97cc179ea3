"""On gcsfuse a descriptor stands for one version of its file, and fails once another host has written the next."""

from __future__ import annotations

import errno
import os

from ...base import system
from ...base.errors import attempt, ignoring
from ...base.pathnames import dirname
from ...filesystem import descriptors, kinds


class Descriptor:
    """One of this process's. The supervisor has a subclass for those of its job."""

    def __init__(self, number: int) -> None:
        self.number = number

    def flags(self) -> int:
        return descriptors.flags_of(self.number)

    def status(self) -> os.stat_result:
        return system.fstat(self.number)

    def upload(self) -> None:
        system.close(system.dup(self.number))

    def continue_on(self, newer: int) -> None:
        system.lseek(newer, system.lseek(self.number, 0, os.SEEK_CUR), os.SEEK_SET)
        descriptors.redirect(self.number, newer)


def before_locking(descriptor: Descriptor, path: str) -> None:
    """Hosts race to create or truncate an empty lock file, and the loser would hear of it when it closes."""
    if _is_affected(path) and descriptor.flags() & os.O_ACCMODE and _is_empty(descriptor):
        if not _upload(descriptor):
            system.listdir(dirname(path))  # which renews gcsfuse's cache
            _reopen(descriptor, path)


def after_locking(descriptor: Descriptor, path: str) -> bool:
    """Return whether it was moved to the version that the last holder wrote."""
    newest = attempt(system.stat, path) if _is_affected(path) else None
    if not newest or newest.st_ino == getattr(attempt(descriptor.status), "st_ino", None):
        return False
    _upload(descriptor)
    _reopen(descriptor, path)
    return True


def _is_affected(path: str) -> bool:
    return kinds.has(path, kinds.Quirk.DESCRIPTORS_GO_STALE)


def _is_empty(descriptor: Descriptor) -> bool:
    found = attempt(descriptor.status)
    return found is not None and not found.st_size


def _upload(descriptor: Descriptor) -> bool:
    """False if another host came first. If that costs any data, it raises."""
    with ignoring(errno.ESTALE if _is_empty(descriptor) else 0):
        descriptor.upload()
        return True
    return False


def _reopen(descriptor: Descriptor, path: str) -> None:
    newer = system.open(path, descriptor.flags())
    try:
        descriptor.continue_on(newer)
    finally:
        system.close(newer)

"""The device and inode that stat shows for a stream. SQLite and HDF5 rely on these staying the same after a move."""

from __future__ import annotations

from typing import NamedTuple

from ..base import system
from ..copies import entries
from ..copies.copy import Copy


class Identity(NamedTuple):
    device: int
    inode: int


# By the folder of a copy that was a stream.
_kept: dict[str, Identity] = {}


def new(descriptor: int) -> Identity:
    """Not the mount's own inode, which another file may get once this one has been published in its place."""
    return Identity(system.fstat(descriptor).st_dev, 1 << 62 | int.from_bytes(system.urandom(6), "big"))


def pass_on(identity: Identity | None, copy: Copy) -> None:
    for folder in list(_kept):
        if not system.access(folder, system.F_OK):
            _kept.pop(folder, None)
    if identity:
        _kept[copy.folder] = identity


def of_copy(local: str) -> Identity | None:
    return _kept.get(entries.folder_holding(local) or "") if _kept else None

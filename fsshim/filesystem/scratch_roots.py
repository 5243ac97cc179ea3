"""Where this user's scratch folders are. It imports little, so that looking for leftovers costs a job nothing."""

from __future__ import annotations

import os
import stat

from ..base import settings, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import join
from . import mounts


def existing_roots() -> list[str]:
    return [path for path in possible_roots() if is_private(path)]


def possible_roots() -> list[str]:
    """The scratch folders that processes with these settings may have used."""
    roots = list(dict.fromkeys(map(private_folder_in, settings.scratch_candidates())))
    if settings.current().scratch and is_healthy(roots[0]):
        del roots[1:]
    return roots


def private_folder_in(parent: str) -> str:
    with ignoring():
        parent = mounts.real_path(parent)
    return join(parent, f"fsshim-{os.geteuid()}")


def is_healthy(path: str) -> bool:
    mount = mounts.mount_of(path)
    # A sandbox's root can be 9p or virtiofs. It is still a better place than memory.
    is_local = mount.is_disk or (mount.point == "/" and mount.type in ("9p", "virtiofs"))
    return is_local and False not in mounts.assumptions(path).values()


def is_private(path: str) -> bool:
    found = attempt(system.lstat, path)
    return (
        found is not None and stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077
    )

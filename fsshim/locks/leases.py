"""The two kinds of lease between hosts, and what any process of a host can tell of its holders' leases."""

from __future__ import annotations

from typing import Union

from ..filesystem import host, mounts
from . import choice, claims
from .redis import RedisLease

Lease = Union[claims.FolderLease, RedisLease]


def lease_on(path: str, family: str, backend: str, token: str = "", seconds: float = 0) -> Lease:
    if backend == choice.REDIS:
        return RedisLease(path, family, token, seconds)
    return claims.FolderLease(claims.folder_for(path, family), token, seconds)


def name_of_lock(path: str, family: str) -> str:
    """On this host."""
    mount = mounts.mount_of(path)
    return f"{family} lock on {mount.relative(path)} of device {mount.device}"


def name_of_lease(path: str, family: str, backend: str | None) -> str:
    """Whoever has been granted a lease shares this lock on its host."""
    return f"a {backend} lease for the {name_of_lock(path, family)}"


def is_lost_on_this_host(path: str) -> bool:
    """Whether any process here, a stopped one too, counts on a lock on `path` that other hosts no longer respect."""
    for family in (choice.FLOCK, choice.FCNTL):
        for backend in (choice.FILES, choice.REDIS):
            name = name_of_lease(path, family, backend)
            if host.is_held(name) and not lease_on(path, family, backend).is_held_on_this_host():
                return host.is_held(name)  # it may have been released this instant
    return False

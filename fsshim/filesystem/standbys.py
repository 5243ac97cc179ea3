"""Who on this host has a standby upload open on a file. The mount lets nobody else use it, so they ask for its end."""

from __future__ import annotations

import contextlib

from ..base import system
from . import host, mounts


def hold(target: str, lock: host.HostLock) -> None:
    lock.acquire(_name_of(target), shared=True)


def exists(target: str) -> bool:
    return host.is_held(_name_of(target))


def is_asked_to_end(target: str) -> bool:
    return host.is_held(f"end of {_name_of(target)}")


def ask_to_end(target: str, seconds: float) -> bool:
    """Return whether there is none any more. Its holder answers on a timer."""
    if not exists(target):
        return True
    with contextlib.closing(host.HostLock()) as request:
        request.acquire(f"end of {_name_of(target)}", shared=True)
        return system.wait_until(lambda: not exists(target), seconds, longest_pause=0.01)


def _name_of(target: str) -> str:
    mount = mounts.mount_of(target)
    return f"standby of {mount.relative(target)} on {mount.device}"

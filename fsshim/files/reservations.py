"""Files that this process streams to a mount, but that other processes of this host may want to share.

A log is one. While it is an upload nobody else can use it, so whoever needs it asks, and its writer moves it to a copy.
The writer holds a host lock on the name. The one who asks holds another, and waits for the first.
"""

from __future__ import annotations

import contextlib
from typing import Iterator

from ..base import runtime, system
from ..base.errors import attempt
from ..base.pathnames import is_within
from ..filesystem import host, mounts, probe

# One look at this name spares a writer a look at each of its files.
_ANY_REQUEST = "asking for a streamed file"


class _Own:
    def __init__(self) -> None:
        self.turn, self.holder = system.new_rlock(), host.HostLock()
        # Those whose stream is open, with the name of each one's lock.
        self.targets: dict[str, str] = {}
        # The names whose stream is being opened, and by which thread.
        self.opening: set[tuple[str, int]] = set()


_own = _Own()


@contextlib.contextmanager
def reserving(target: str) -> Iterator[bool]:
    """Yield False if somebody else is busy with the file. The reservation lasts if the block calls `keep`."""
    name, is_granted = _name_of(target), False
    opening = name, system.thread_id()
    if opening in _own.opening:
        yield False
        return
    try:
        _own.opening.add(opening)
        with _own.turn:
            is_granted = name not in _own.holder.names and bool(attempt(_own.holder.acquire, name, wait=False))
        yield is_granted
    finally:
        if is_granted and target not in _own.targets:
            _unlock(name)
        _own.opening.discard(opening)


def keep(target: str) -> None:
    _own.targets[str(target)] = _name_of(target)


def release(target: str) -> None:
    name = _own.targets.pop(target, None)
    if name:
        _unlock(name)


def follow(source: str, target: str | None) -> None:
    for old in [old for old in own() if is_within(old, source)]:
        release(old)
        if target:
            with reserving(new := target + old[len(source) :]) as is_granted:
                if is_granted:
                    keep(new)


def own() -> list[str]:
    return list(_own.targets)


def is_own(target: str) -> bool:
    return target in _own.targets


def exists(target: str) -> bool:
    """Whether any process has reserved it. On a mount with no known lack, none has."""
    lacks = probe.known(target, "append") is False or probe.known(target, "random-write") is False
    return lacks and bool(attempt(host.is_held, _name_of(target)))


def asked_for() -> list[str]:
    if not host.is_held(_ANY_REQUEST):
        return []
    return [target for target, name in list(_own.targets.items()) if host.is_held(f"asking for {name}")]


@contextlib.contextmanager
def handed_over(target: str) -> Iterator[None]:
    """Have another process give up its reservation, and let none make one during the block.

    One that is stopped, or cannot move its file, keeps it. The mount then has its say, as it does without fsshim.
    """
    name, lock = _name_of(target), host.HostLock()
    with contextlib.closing(lock):
        # A signal handler would wait in vain for the open that it has interrupted.
        is_ours = is_own(target) or (name, system.thread_id()) in _own.opening
        if not is_ours and attempt(lock.acquire, name, shared=True, wait=False) is False:
            lock.acquire(_ANY_REQUEST, shared=True)
            lock.acquire(f"asking for {name}", shared=True)
            lock.acquire(name, shared=True, seconds=runtime.PATIENCE_SECONDS)
        yield


def _name_of(target: str) -> str:
    mount = mounts.mount_of(target)
    return f"streaming {mount.relative(target)} on {mount.device}"


def _unlock(name: str) -> None:
    with _own.turn:
        _own.holder.release(name)
        if not _own.holder.names:
            _own.holder.close()


def after_fork_in_child() -> None:
    _Own.__init__(_own)

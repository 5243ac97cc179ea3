"""Telling whether the process that wrote a copy is alive, and whose child it was."""

from __future__ import annotations

import contextlib
import functools

from ..base import runtime
from ..base.errors import attempt
from ..filesystem import host, mounts

_tokens: dict[tuple[int, str], tuple[str, host.HostLock]] = {}


def own_token(table: str) -> str:
    """A name that this process holds a lock on for as long as it lives."""
    key = (runtime.process.id, table)
    if key not in _tokens:
        token, lock = f"{host.new_token()}@{own_name()}", host.HostLock(table)
        lock.acquire(token)
        _tokens.setdefault(key, (token, lock))
    return _tokens[key][0]


def is_alive(token: str, table: str) -> bool:
    """The lock shows across containers. /proc shows a process that has closed all its descriptors."""
    name = token.partition("@")[2]
    return host.is_held(token, table) or (bool(name) and _describe(name.partition(":")[0])[0] == name)


def own_name() -> str:
    return ancestry().partition(" ")[0]


def ancestry() -> str:
    """The names of this process and of those above it."""
    return _ancestry(runtime.process.id)


@functools.lru_cache(maxsize=1)
def _ancestry(_: int) -> str:
    names = []
    name, parent = _describe("self")
    while name:
        names.append(name)
        name, parent = _describe(parent)
    return " ".join(names)


def _describe(process: str) -> tuple[str, str]:
    """A live process's name, which is its id and when it started, and its parent's id."""
    number, _, rest = (attempt(mounts.read_file, f"/proc/{process}/stat") or b"").partition(b" ")
    fields = rest.rpartition(b")")[2].decode().split()
    with contextlib.suppress(IndexError):
        if fields[0] not in "ZX":
            return f"{number.decode()}:{fields[19]}", fields[1]
    return "", ""

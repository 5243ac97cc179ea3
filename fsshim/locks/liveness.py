"""A claim's name, which says who made it, and how to tell that its maker is dead."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..base import system
from ..base.errors import ignoring
from ..base.pathnames import basename, join
from ..filesystem import host, scratch

_NAME = re.compile(r"v1\.(\w+)\.(\w+)\.(\d+)\.(\d+)\.(\d+)(?:\.d)?")
_ANY_VERSION = re.compile(r"v\d+\.")
_SIGHTINGS_KEPT = 1000

_first_seen: dict[str, float] = {}


class Claim(NamedTuple):
    host: str
    token: str
    lease: float
    written_at: int  # only ever a hint, since the hosts' clocks may differ
    beat: int

    @property
    def name(self) -> str:
        return f"v1.{self.host}.{self.token}.{round(self.lease * 1000)}.{self.written_at}.{self.beat}"

    def is_dead(self) -> bool:
        if self.host == host.identity():
            return not host.is_held(self.token)
        return system.now() - _seen_at(self.name) > self.lease


def is_claim(name: str) -> bool:
    return _ANY_VERSION.match(basename(name)) is not None


def parse(name: str) -> Claim | None:
    """None for the claim of a newer fsshim, whose rules this one does not know."""
    match = _NAME.fullmatch(basename(name))
    return match and Claim(match[1], match[2], int(match[3]) / 1000, int(match[4]), int(match[5]))


def _seen_at(name: str) -> float:
    """When this host first saw a name. Scratch remembers it, since one attempt is often all that a process makes."""
    seen_at = _first_seen.get(name)
    if seen_at is None:
        seen_at = system.now()
        with ignoring(), host.exclusive(f"the sightings of {os.geteuid()}"):
            path = join(scratch.root(), f"sightings-{host.identity()}")
            sightings = scratch.load(path) or {}
            seen_at = sightings.setdefault(name, seen_at)
            scratch.save(path, dict(list(sightings.items())[-_SIGHTINGS_KEPT // 10 :]))
        if len(_first_seen) > _SIGHTINGS_KEPT:
            _first_seen.clear()
        _first_seen[name] = seen_at
    return seen_at

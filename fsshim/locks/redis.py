"""The lock between hosts on a Redis server, whose clock times the leases.

A lock is a hash of claims, `KIND.HOST.TOKEN`, each with the time at which it runs out. Its key does not say which
store the file is on, since hosts have no common name for one. Only claims from this host can be told apart by that.
"""

from __future__ import annotations

import functools
from typing import Any

from ..base import settings
from ..filesystem import host, mounts
from . import stores
from .choice import Refused
from .redis_client import send

_SAME_TYPES = (("nfs", "nfs4"), ("cifs", "smb3"))

# Each script starts by dropping the claims that have run out, and by finding the caller's own.
_PRELUDE = """
local key, owner, lease = KEYS[1], ARGV[1], tonumber(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local own, others = nil, {}
for _, claim in ipairs(redis.call('HKEYS', key)) do
    if tonumber(redis.call('HGET', key, claim)) < now then redis.call('HDEL', key, claim)
    elseif claim:sub(3) == owner then own = claim
    elseif claim ~= 'wanted' then table.insert(others, claim) end
end
local function keep(claim, milliseconds)
    redis.call('HSET', key, claim, now + milliseconds)
    if redis.call('PTTL', key) < milliseconds then redis.call('PEXPIRE', key, milliseconds) end
end
"""
_ATTEMPT = """
local kind, announce, elsewhere = ARGV[3], ARGV[4], ARGV[5]
local rivals = {}
for _, claim in ipairs(others) do
    if not elsewhere:find(claim:sub(3), 1, true) then table.insert(rivals, claim) end
end
for _, claim in ipairs(rivals) do
    if kind == 'x' or claim:sub(1, 1) ~= 's' then
        if announce == '1' then keep('wanted', 1000) end
        return rivals
    end
end
if own then redis.call('HDEL', key, own) end
keep(kind .. '.' .. owner, lease)
return {}
"""
_RENEW = """
if own then keep(own, lease) end
return own and 1 or 0
"""
_IS_HELD_BY = """
for _, claim in ipairs(others) do
    if claim:sub(3, 2 + #ARGV[3]) == ARGV[3] then return 1 end
end
return 0
"""
_RELEASE = """
local was_ours = own and redis.call('HDEL', key, own) or 0
return {was_ours, #others == 0 and redis.call('HDEL', key, 'wanted') or 0}
"""


class RedisLease:
    """One holder's claim between hosts. It has the methods of `claims.FolderLease`."""

    def __init__(self, path: str, family: str, token: str, lease: float) -> None:
        self._path, self._keys = path, keys_for(path, family)
        self._send = functools.partial(send, settings.current().locks, path)
        self._owner, self._lease = f"{host.identity()}.{token}", lease
        self._claimed: set[str] = set()
        self.holders: list[str] = []
        self._on_other_stores: set[str] = set()

    def attempt(self, shared: bool, announce: bool) -> bool:
        """Key by key, since a cluster keeps them on different nodes. Everybody goes in one order."""
        is_conversion = bool(self._claimed)
        for index, key in enumerate(self._keys):
            if not self._take(key, shared, announce):
                for taken in self._keys[:index]:
                    self._attempt(taken, True, False) if is_conversion else self._run(_RELEASE, taken)
                self._claimed = self._claimed if is_conversion else set()
                return False
        return True

    def suspect_seconds(self) -> float:
        return 0.0  # the server has dropped whoever died more than a lease ago

    def renew(self) -> bool:
        return all(self._run(_RENEW, key) for key in self._keys)

    def release(self) -> tuple[bool, bool]:
        answers = [self._run(_RELEASE, key) for key in sorted(self._claimed, reverse=True)]
        self._claimed.clear()
        return all(was_ours for was_ours, _ in answers), any(wanted for _, wanted in answers)

    def is_taken(self) -> bool:
        return any(claim != b"wanted" for key in self._keys for claim in self._send("HKEYS", key))

    def is_held_on_this_host(self) -> bool:
        return all(self._send("EVAL", _PRELUDE + _IS_HELD_BY, 1, key, "", 0, host.identity()) for key in self._keys)

    def _take(self, key: str, shared: bool, announce: bool) -> bool:
        earlier, self._claimed = self._claimed, {*self._claimed, key}  # an interrupted request may have been served
        while True:
            try:
                self.holders = self._attempt(key, shared, announce)
            except Refused:
                self._claimed = earlier
                raise
            here = [claim for claim in self.holders if claim[2:].startswith(f"{host.identity()}.")]
            dead = [claim for claim in here if not host.is_held(claim.rpartition(".")[2])]
            elsewhere = [claim for claim in here if claim not in dead and self._is_on_another_store(claim)]
            if not dead and not elsewhere:
                return not self.holders
            self._on_other_stores.update(elsewhere)
            if dead:
                self._send("HDEL", key, *dead)

    def _attempt(self, key: str, shared: bool, announce: bool) -> list[str]:
        rivals = self._run(_ATTEMPT, key, "s" if shared else "x", +announce, " ".join(self._on_other_stores))
        return sorted(map(bytes.decode, rivals))

    def _is_on_another_store(self, claim: str) -> bool:
        token, ours = claim.rpartition(".")[2], mounts.mount_of(self._path)
        for other in mounts.table().values():
            if other.device != ours.device and not other.local and host.is_held(name_of_place(token, other)):
                # A process that uses two mounts at once would otherwise wait for itself.
                return host.is_held_here(token) or stores.is_another_store(other, self._path)
        return False

    def _run(self, script: str, key: str, *arguments: object) -> Any:
        return self._send("EVAL", _PRELUDE + script, 1, key, self._owner, round(self._lease * 1000), *arguments)


def name_of_place(token: str, mount: mounts.Mount) -> str:
    """A holder keeps this lock on its host, to show which mount its claim is for."""
    return f"the claim {token} is on device {mount.device}"


def keys_for(path: str, purpose: str) -> list[str]:
    """One for each type under which a host may see this store. Every host has the first."""
    mount = mounts.mount_of(path)
    types = next((names for names in _SAME_TYPES if mount.type in names), (mount.type,))
    if mount.type == "fuse":  # as in a pod, where a helper does the mounting
        types = ("fuse", "fuse.gcsfuse")
    elif mount.type.startswith("fuse."):
        types = ("fuse", mount.type)
    # Not by the mount point or the source, which are each host's own choice.
    return [f"fsshim:v1:{purpose}:{host.digest(name, mount.relative(path))}" for name in types]

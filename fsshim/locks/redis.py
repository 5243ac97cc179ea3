"""The lock between hosts on a Redis server, whose clock times the leases.

A lock is a hash of claims, `KIND.HOST.TOKEN`, each with the time at which it runs out.
"""

from __future__ import annotations

import functools
from typing import Any

from .. import settings
from ..filesystem import host, mounts
from .choice import refusal

_TIMEOUT_SECONDS = 2.0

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
local kind, announce = ARGV[3], ARGV[4]
for _, claim in ipairs(others) do
    if kind == 'x' or claim:sub(1, 1) ~= 's' then
        if announce == '1' then keep('wanted', 1000) end
        return others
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
_RELEASE = """
local was_ours = own and redis.call('HDEL', key, own) or 0
return {was_ours, #others == 0 and redis.call('HDEL', key, 'wanted') or 0}
"""


class RedisLease:
    def __init__(self, path: str, family: str, token: str, lease: float) -> None:
        self._key = key_for(path, family)
        self._send = functools.partial(send, settings.current().locks, path)
        self._owner, self._lease = f"{host.identity()}.{token}", lease
        self._is_held = False
        self.holders: list[str] = []

    def attempt(self, shared: bool, announce: bool) -> bool:
        while True:
            self.holders = sorted(claim.decode() for claim in self._run(_ATTEMPT, "s" if shared else "x", +announce))
            here = [claim for claim in self.holders if claim[2:].startswith(f"{host.identity()}.")]
            dead = [claim for claim in here if not host.is_held(claim.rpartition(".")[2])]
            if not dead:
                self._is_held |= not self.holders
                return not self.holders
            self._send("HDEL", self._key, *dead)

    def suspect_seconds(self) -> float:
        return 0.0  # the server has dropped whoever died more than a lease ago

    def renew(self) -> bool:
        return bool(self._run(_RENEW))

    def release(self) -> tuple[bool, bool]:
        was_held, self._is_held = self._is_held, False
        was_ours, wanted = self._run(_RELEASE) if was_held else (0, 0)
        return bool(was_ours), bool(wanted)

    def is_taken(self) -> bool:
        return any(claim != b"wanted" for claim in self._send("HKEYS", self._key))

    def _run(self, script: str, *arguments: object) -> Any:
        return self._send("EVAL", _PRELUDE + script, 1, self._key, self._owner, round(self._lease * 1000), *arguments)


def key_for(path: str, purpose: str) -> str:
    """Not by the mount point or the source, which are each host's own choice."""
    mount = mounts.mount_of(path)
    return f"fsshim:v1:{purpose}:{host.digest(mount.type, mount.relative(path))}"


def send(url: str, path: str, *command: object) -> Any:
    try:
        import redis
    except ImportError:
        raise refusal("FSSHIM_LOCKS names a Redis server, so install redis-py: pip install redis", path) from None
    try:
        return _client(url).execute_command(*command)
    except (redis.RedisError, OSError, TypeError, ValueError) as error:  # the last two: a bad option in the URL
        reason = f"cannot use the Redis server in FSSHIM_LOCKS, {settings.without_password(url)}: {error}"
    raise refusal(reason, path)


@functools.lru_cache(maxsize=None)
def _client(url: str) -> Any:
    """Its pool of connections looks after threads and forks."""
    import redis

    client = redis.Redis.from_url(url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS)
    client.connection_pool.connection_kwargs["decode_responses"] = False  # whatever the URL says
    return client

"""Which locks protect a path. Every host must come to the same answer, so only the mount and the setting count."""

from __future__ import annotations

import errno
import functools
from typing import Callable, NamedTuple

from .. import report, settings
from ..filesystem import kinds, mounts, probe

FLOCK, FCNTL = "flock", "fcntl"
# fsshim's own lock around publishing and moving, which must not collide with the job's locks.
PUBLISH = "publish"
FILES, REDIS = "files", "redis"

USE_REDIS = "for exclusion between hosts set FSSHIM_LOCKS=redis://host:port/db"


class Plan(NamedTuple):
    # Take the kernel's lock on the file. It works, as far as it reaches.
    kernel: bool
    # Take fsshim's lock, which always covers this host...
    own: bool
    # ...and other hosts through FILES or REDIS.
    backend: str | None = None
    # What to tell the user, if this is a fallback.
    remark: str | None = None


class Refused(OSError):
    """The lock that was asked for cannot be had, and a weaker one will not do."""


_refusals: set[str] = set()


def refusal(reason: str, path: str) -> Refused:
    """It is printed too, because lock libraries swallow the error and try again."""
    if reason not in _refusals:
        _refusals.add(reason)
        report.alarm(f"locks are refused: {reason}")
    return Refused(*report.error(errno.ENOLCK, reason).args, path)


def plan(path: str, family: str) -> Plan:
    """The plan for a real path, announced if it is a fallback."""
    return _plan(path, family, mounts.mount_of(path), settings.current())


@functools.lru_cache(maxsize=64)
def _plan(path: str, family: str, mount: mounts.Mount, _: settings.Settings) -> Plan:
    """Remembered until the mount table is next read."""
    scope = probe.scope(path, FCNTL if family == FCNTL else FLOCK)
    chosen = choose(path, family, scope, functools.partial(probe.missing, path))
    if chosen.remark and family in (FLOCK, FCNTL):
        report.fallback(mount.point, f"{family} locks", chosen.remark)
    return chosen


def has_sound_protocol(mount: mounts.Mount, missing: Callable[..., list[str]]) -> bool:
    """Whether lock files are known to hold between hosts."""
    kind = kinds.kind_of(mount)
    # The HDFS gateway has the line of any NFS server, and a mkdir that succeeds for everybody.
    return bool(kind.protocol) and not (kind.name == kinds.NFS and missing("random-write"))


def choose(path: str, family: str, scope: str, missing: Callable[..., list[str]]) -> Plan:
    mode = settings.current().locks
    mount = mounts.mount_of(path)
    kernel = scope != kinds.FAILS
    # A staged file is locked through its copy, and publishing replaces the inode that the kernel has locked.
    pathwise = family not in (FLOCK, FCNTL) or (kernel and bool(missing(*probe.IN_PLACE, "append")))
    if mount.local and kernel:
        return Plan(True, pathwise)
    if mode == settings.INVALID:
        raise refusal("FSSHIM_LOCKS is not valid, and no weaker lock is used in its place", path)
    if mode == "off" and family != PUBLISH:
        return Plan(False, False, None, "has every lock granted, excluding nobody, because FSSHIM_LOCKS=off")
    lack = f"has {family} locks that reach only this host" if kernel else f"does not support {family} locks"
    if mode.startswith("redis"):
        return Plan(kernel, True, REDIS, None if kernel else f"{lack}; using Redis instead")

    protocol = has_sound_protocol(mount, missing)
    if family == PUBLISH and missing(*probe.RENAMING):
        wanted = True  # in every mode: the claim shows other hosts that a record's writer is alive
    elif mode == "auto":
        wanted = not kernel or (scope == kinds.HOST and protocol) or (scope == kinds.CLUSTER and pathwise)
    else:
        wanted = mode == "files"
    if wanted and missing("unlink"):
        if mode == "files" and family != PUBLISH:
            raise refusal(f"{mount.point} cannot delete a lock file; {USE_REDIS}", path)
        return Plan(kernel, True, None, f"{lack} and cannot delete lock files, so {USE_REDIS}")
    if not wanted:
        remark = None if kernel else f"{lack}; excluding this host only, because FSSHIM_LOCKS={mode}"
        return Plan(kernel, pathwise or not kernel, None, remark)
    if protocol or mount.local:
        return Plan(kernel, True, FILES, None if mode == "files" and kernel else f"{lack}; using lock files")
    doubt = (
        f"which reach other hosts only if they see the folder without delay (see `{report.command('verify-locks')}`)"
    )
    return Plan(kernel, True, FILES, f"{'gets' if kernel else lack + '; using'} lock files, {doubt}")

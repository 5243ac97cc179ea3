"""Which locks protect a path. Every host must come to the same answer, so only the mount and the setting count."""

from __future__ import annotations

import errno
import functools
import os
from typing import Callable, NamedTuple

from ..base import report, settings
from ..filesystem import kinds, mounts, probe

FLOCK, FCNTL = "flock", "fcntl"
# fsshim's own lock around publishing and moving, which must not collide with the job's locks.
PUBLISH = "publish"
FILES, REDIS = "files", "redis"

USE_REDIS = "for exclusion between hosts set FSSHIM_LOCKS=redis://host:port/db"
_GCSFUSE_CACHE = (
    "; files in other folders than the lock's stay cached for 60 s, so if hosts that take turns get "
    "'Stale file handle', mount with --metadata-cache-ttl-secs=0"
)

# Launchers' variables: a job spans hosts if the first is larger than the second, which is 1 where there is none.
_SIZES = (
    *[(name, "") for name in ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PBS_NUM_NODES", "AWS_BATCH_JOB_NUM_NODES")],
    *[(name, "") for name in ("GROUP_WORLD_SIZE", "PET_NNODES", "NNODES", "NUM_NODES", "AZUREML_NODE_COUNT")],
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
)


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
        advice = _GCSFUSE_CACHE if chosen.backend and kinds.has(path, kinds.Quirk.LISTING_RENEWS_FILES) else ""
        report.fallback(mounts.label(path), f"{family} locks", chosen.remark + advice)
    return chosen


def reader_plan(path: str, family: str) -> Plan:
    """The plan for a library that only reads. It writes nothing, unless other hosts may change the file in place."""
    mount, mode = mounts.mount_of(path), settings.current().locks
    if mount.local or mode not in ("auto", "local", "off"):
        return plan(path, family)
    if mode == "off":
        return Plan(False, False)
    kernel, kind = probe.grants_shared_locks(path, family), kinds.kind_of(mount)
    in_place = [probe.known(path, name) for name in (*probe.IN_PLACE, "append")]
    # Writers on an object store put a new file in the old one's place.
    is_cluster = not mount.type.startswith("fuse") and kind.protocol is not None
    if mode == "auto" and False not in in_place and not mount.read_only:
        if not kernel or (is_cluster and getattr(kind, family) == kinds.HOST):
            return plan(path, family)
    # Whatever is not known, this host's writers may have found out, and then they hold fsshim's lock alone.
    return Plan(kernel, not (all(in_place) and probe.known(path, family)))


def _spans_hosts() -> bool:
    for everywhere, here in _SIZES:
        sizes = os.environ.get(everywhere, ""), os.environ.get(here, "") if here else "1"
        if all(map(str.isdecimal, sizes)) and int(sizes[0]) > int(sizes[1]):
            return True
    return False


def has_sound_protocol(mount: mounts.Mount, missing: Callable[..., list[str]], path: str) -> bool:
    """Whether lock files are known to hold between hosts."""
    kind = kinds.kind_of(mount)
    if kinds.Quirk.NAMES_COME_FROM_LISTING in kind.quirks:
        return renews_listing_by_merging(path)
    return bool(kind.protocol) and not (kinds.Quirk.MAY_BE_HDFS_GATEWAY in kind.quirks and missing("random-write"))


def renews_listing_by_merging(path: str) -> bool:
    """rclone can read back only with a write cache, which would hold back a claim, like the data, for seconds."""
    if not kinds.has(path, kinds.Quirk.NAMES_COME_FROM_LISTING) or mounts.mount_of(path).read_only:
        return False
    # A host that could not test it must not take a weaker lock than the others.
    return not probe.ask(path, ["read-back"])["read-back"].works and not probe.missing(path, "merge-directory")


def _lacks_any(path: str, missing: Callable[..., list[str]], first: str, *others: str) -> bool:
    """With as little probing as will tell. A mount that lacks any usually lacks the first."""
    return any(probe.known(path, name) is False for name in others) or bool(missing(first) or missing(*others))


def choose(path: str, family: str, scope: str, missing: Callable[..., list[str]]) -> Plan:
    mode = settings.current().locks
    mount = mounts.mount_of(path)
    kernel = scope != kinds.FAILS
    # A staged file is locked through its copy, and publishing replaces the inode that the kernel has locked.
    pathwise = family not in (FLOCK, FCNTL) or (kernel and _lacks_any(path, missing, *probe.IN_PLACE, "append"))
    if mount.local and kernel:
        return Plan(True, pathwise)
    if mode == settings.INVALID:
        raise refusal("FSSHIM_LOCKS is not valid, and no weaker lock is used in its place", path)
    if mode == "off" and family != PUBLISH:
        return Plan(False, False, None, "has every lock granted, excluding nobody, because FSSHIM_LOCKS=off")
    lack = f"has {family} locks that reach only this host" if kernel else f"does not support {family} locks"
    if mode.startswith("redis"):
        return Plan(kernel, True, REDIS, None if kernel else f"{lack}; using Redis instead")

    protocol = has_sound_protocol(mount, missing, path)
    if mode == "auto":
        wanted = not kernel or (scope == kinds.HOST and protocol) or (scope == kinds.CLUSTER and pathwise)
        # Two hosts that each write a whole file anew would lose each other's changes.
        wanted = wanted or (family == PUBLISH and _lacks_any(path, missing, *probe.IN_PLACE, "append"))
    else:
        wanted = mode == "files"
    # In every mode: the claim shows other hosts that a record's writer is alive.
    wanted = wanted or (family == PUBLISH and _lacks_any(path, missing, *probe.RENAMING))
    if wanted and missing("unlink"):
        if mode == "files" and family != PUBLISH:
            raise refusal(f"{mounts.label(path)} cannot delete a lock file; {USE_REDIS}", path)
        return Plan(kernel, True, None, f"{lack} and cannot delete lock files, so {USE_REDIS}")
    if not wanted:
        remark = None if kernel else f"{lack}; excluding this host only, because FSSHIM_LOCKS={mode}"
        if mode == "auto" and scope == kinds.HOST and _spans_hosts():
            remark = f"{lack}, and this job runs on several; {USE_REDIS}"
        return Plan(kernel, pathwise or not kernel, None, remark)
    if protocol or mount.local:
        return Plan(kernel, True, FILES, None if mode == "files" and kernel else f"{lack}; using lock files")
    doubt = (
        f"which reach other hosts only if they see the folder without delay (see `{report.command('verify-locks')}`)"
    )
    return Plan(kernel, True, FILES, f"{'gets' if kernel else lack + '; using'} lock files, {doubt}")

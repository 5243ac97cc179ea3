"""What a mount can do: assumed, known or probed, and remembered for every process of this user."""

from __future__ import annotations

import errno
import functools
import os
import posix
import stat
import time
from typing import Iterable, NamedTuple

from .. import report
from ..errors import ignoring
from ..pathnames import dirname, join
from . import host, kinds, launching, mounts, scratch
from .mounts import Mount

# What a library that goes back and forth in its file relies on.
IN_PLACE = ("random-write", "update", "read-back", "truncate")
# What the holder of any file object may rely on.
LIKE_A_DISK = (*IN_PLACE, "append", "write-after-fsync")
# Probed together, since a job that needs one soon needs the others, and each probe starts a process.
WRITING = (*LIKE_A_DISK, "overwrite", "read-while-writing", "mmap")
RENAMING = ("rename", "replace", "rename-directory")

# Every way in which some mount says "unsupported". Most also mean a real fault, so the probe decides.
UNSUPPORTED = frozenset(
    (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, 524, errno.ENOLCK, errno.EPERM, errno.EINVAL, errno.EBADF)
    + (errno.ESPIPE, errno.EROFS, errno.EIO, errno.EEXIST, errno.EMFILE)
)

# How long an answer is believed when nothing tells this mount from the next one at the same place.
_UNIDENTIFIED_SECONDS = 60.0
_LOCK_FAMILIES = ("flock", "fcntl")


class Answer(NamedTuple):
    works: bool | None  # None: could not test
    remark: str | None
    source: str  # "assumed", "known" or "probed"


# (mount identity, and the folder if the answer is only about that) -> (until when, answers)
_remembered: dict[tuple[str, str], tuple[float, dict[str, Answer]]] = {}


def missing(path: str, *capabilities: str) -> list[str]:
    """Those of `capabilities` that are known to be unsupported at a real path."""
    return [name for name, answer in ask(path, capabilities).items() if answer.works is False]


def known_to_work(path: str, *capabilities: str) -> bool:
    """From what this process has already found out. It never sets off a probe."""
    answers = _recall(_identify(mounts.mount_of(path))[0], "")
    return all(name in answers and answers[name].works for name in capabilities) and not mounts.assumptions(path)


def refuse_if_assumed_missing(path: str, capability: str) -> None:
    """Fail as a mount without it would, so that FSSHIM_ASSUME leads to the same fallback."""
    if mounts.assumptions(path).get(capability) is False:
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP), path)


def ask(path: str, capabilities: Iterable[str], fresh: bool = False) -> dict[str, Answer]:
    """`fresh` is for a person who asks: it ignores the cache, and never leaves a file on Mountpoint."""
    mount = mounts.mount_of(path)
    kind = kinds.kind_of(mount)
    assumed = mounts.assumptions(path)
    answers = {}
    for name in capabilities:
        is_lock = name.startswith(_LOCK_FAMILIES)
        if name in assumed:
            answers[name] = Answer(assumed[name], None, "assumed")
        elif name in _LOCK_FAMILIES and getattr(kind, name) == kinds.FAILS:
            answers[name] = Answer(False, None, "known")
        elif name in kind.known or mount.local or (mount.type in mounts.CLUSTER_TYPES and not is_lock):
            answers[name] = Answer(kind.known.get(name, True), None, "known")
        elif kind.known and (fresh or name == "mmap"):
            answers[name] = Answer(None, "a probe file might stay for good", "known")
    unknown = [name for name in capabilities if name not in answers]
    if unknown:
        answers = {**_probed(path, mount, unknown, fresh), **answers}  # a probe answers more than it was asked
    return {name: answers[name] for name in capabilities}


def scope(path: str, family: str, answer: Answer | None = None) -> str:
    """How far the kernel's flock or fcntl locks reach."""
    answer = answer or ask(path, [family])[family]
    mount = mounts.mount_of(path)
    if answer.works is False:
        return kinds.FAILS
    reach: str = getattr(kinds.kind_of(mount), family)
    # Only FUSE hands a lock to its daemon without also recording it.
    if reach == kinds.UNKNOWN and mount.type.startswith("fuse") and answer.remark == "kept by the kernel":
        return kinds.HOST
    return kinds.UNKNOWN if reach == kinds.FAILS else reach


def _probed(path: str, mount: Mount, names: list[str], fresh: bool) -> dict[str, Answer]:
    identity, is_unique = _identify(mount)
    known = {} if fresh else {**_recall(identity, dirname(path)), **_recall(identity, "")}
    if all(name in known for name in names):
        return known
    # Ranks that start together wait here for the first one's answers.
    with host.exclusive(f"the probe of {identity} by {os.geteuid()}"):
        stored = _load(identity, is_unique)
        wanted = [name for name in names if fresh or name not in stored]
        for needed, group in ((WRITING, WRITING + RENAMING), (RENAMING, RENAMING), (_LOCK_FAMILIES, _LOCK_FAMILIES)):
            if set(wanted) & set(needed) and not kinds.kind_of(mount).known:
                wanted += [name for name in group if name not in stored and name not in wanted]
        found = _run(path, mount, wanted) if wanted else {}
        # A lock that worked on a file we could only read has not shown that it excludes.
        sure = {name: a for name, a in found.items() if a.works is not None and a.remark != "shared lock only"}
        if sure:
            stored.update(sure)
            _store(identity, stored)
    _remembered[identity, ""] = (time.monotonic() + _UNIDENTIFIED_SECONDS, stored)
    unsure = {name: answer for name, answer in found.items() if name not in stored}
    if unsure:
        if len(_remembered) > 4096:
            _remembered.clear()
        here = dirname(path)
        _remembered[identity, here] = (time.monotonic() + _UNIDENTIFIED_SECONDS, {**_recall(identity, here), **unsure})
    return {**unsure, **stored}


def _recall(identity: str, folder: str) -> dict[str, Answer]:
    until, answers = _remembered.get((identity, folder), (0.0, {}))
    return answers if until > time.monotonic() else {}


@functools.lru_cache(maxsize=16)  # each reading of the mount table makes new objects
def _identify(mount: Mount) -> tuple[str, bool]:
    """Two mounts in a row can have the same line in the table. Their entries in sysfs still differ."""
    try:
        serial = posix.lstat(f"/sys/class/bdi/{mount.device}").st_ino
    except OSError:
        serial = 0
    line = (mount.device, mount.point, mount.type, mount.source, mount.options)
    return host.digest(host.boot(), serial, *line), bool(serial)


def _load(identity: str, is_unique: bool) -> dict[str, Answer]:
    try:
        path = join(scratch.folder("probes-v1"), identity)
        age = abs(time.time() - posix.stat(path).st_mtime)
        answers = {name: Answer(*answer) for name, answer in (scratch.load(path) or {}).items()}
    except OSError:
        return {}
    if is_unique or age < _UNIDENTIFIED_SECONDS:
        return answers
    # These are the dear ones to find out again, and a stale "no" costs only speed.
    if "unlink" in answers and not answers["unlink"].works:
        return answers
    return {name: answer for name, answer in answers.items() if answer.remark == "never returns"}


def _store(identity: str, answers: dict[str, Answer]) -> None:
    with ignoring():  # without scratch, each process probes for itself
        folder = scratch.folder("probes-v1")
        scratch.save(join(folder, identity), answers)
        for entry in sorted(posix.scandir(folder), key=lambda entry: entry.stat().st_mtime)[:-256]:
            posix.unlink(entry.path)


def _run(path: str, mount: Mount, names: list[str]) -> dict[str, Answer]:
    try:
        mode = posix.stat(path).st_mode
    except OSError:
        mode = 0
    folder = dirname(path)
    if stat.S_ISDIR(mode) and (path == mount.point or posix.access(path, os.W_OK)):
        folder = path
    answers: dict[str, tuple[bool | None, str | None]] = dict.fromkeys(names, (None, "the folder cannot be written"))
    if not mount.read_only and posix.access(folder, os.W_OK):
        answers.update(launching.probe(folder, names))
    locks = [name for name in names if name in _LOCK_FAMILIES and answers[name][0] is None]
    if locks and stat.S_ISREG(mode):
        for name, answer in launching.probe(path, locks).items():
            answers[name] = (True, "shared lock only") if answer[0] else answer
    report.debug(f"probed {folder}: " + ", ".join(f"{name}={answer[0]}" for name, answer in answers.items()))
    return {name: Answer(*answer, "probed") for name, answer in answers.items()}

"""What probes have found, kept in scratch for every process of this user."""

from __future__ import annotations

from typing import NamedTuple

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import join
from . import host, scratch
from .mounts import Mount

# Earlier releases could be fooled by caches or by a bad moment, so their answers are not used.
_FOLDER = "probes-v3"
_MOST_MOUNTS = 256
# How long an answer is believed when nothing tells this mount from the next one at the same place.
_UNIDENTIFIED_SECONDS = 60.0


class Answer(NamedTuple):
    works: bool | None  # None: could not test
    remark: str | None = None  # for people
    source: str = "probed"  # or "assumed", or "known"
    errno: int | None = None
    hangs: bool = False
    # A lock that the kernel records itself, and so never hands to a FUSE daemon.
    kept_by_kernel: bool = False
    # A lock that was tried on a file that could only be read, and so has not shown that it excludes.
    shared_only: bool = False


# identity -> (when they were found, answers). It serves where scratch is missing or was cleaned.
_own: dict[str, tuple[float, dict[str, Answer]]] = {}


def identify(mount: Mount) -> tuple[str, bool]:
    """A name for the mount, and whether it is unique. Two in a row can have one line, but not one entry in sysfs."""
    entry = attempt(system.lstat, f"/sys/class/bdi/{mount.device}")
    line = (mount.device, mount.point, mount.type, mount.source, mount.options)
    return host.digest(host.boot(), entry and entry.st_ino, *line), bool(entry)


def path_of(mount: Mount) -> str:
    """The file that changes whenever a probe of the mount has stored answers."""
    return join(scratch.root(), _FOLDER, identify(mount)[0])


def load(mount: Mount) -> dict[str, Answer]:
    identity, is_unique = identify(mount)
    found_at, answers = _own.get(identity, (0.0, {}))
    with ignoring():
        path = join(scratch.root(), _FOLDER, identity)
        found_at = max(found_at, system.stat(path).st_mtime)
        answers = {**answers, **{name: Answer(*answer) for name, answer in (scratch.load(path) or {}).items()}}
    _own[identity] = (found_at, answers)
    if is_unique or abs(system.wall_time() - found_at) < _UNIDENTIFIED_SECONDS:
        return answers
    # These are the dear ones to find out again, and a stale "no" costs only speed.
    if "unlink" in answers and not answers["unlink"].works:
        return answers
    return {name: answer for name, answer in answers.items() if answer.hangs}


def add(mount: Mount, found: dict[str, Answer]) -> None:
    """The caller keeps other writers out."""
    identity, answers = identify(mount)[0], {**load(mount), **found}
    _own[identity] = (system.wall_time(), answers)
    with ignoring():  # without scratch, each process probes for itself
        folder = scratch.folder(_FOLDER)
        scratch.save(join(folder, identity), answers)
        paths = [join(folder, name) for name in system.listdir(folder)]
        for path in sorted(paths, key=lambda path: system.stat(path).st_mtime)[:-_MOST_MOUNTS]:
            system.unlink(path)

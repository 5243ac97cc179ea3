"""This user's private folder on a healthy local disk."""

from __future__ import annotations

import _io
import contextlib
import errno
import json
import os
import stat
from typing import Any, Iterator

from ..base import report, settings, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import folders_up, join
from . import mounts, scratch_roots
from .scratch_roots import existing_roots as existing_roots

# With more files than this, counting them gets only a share of the running time.
_FEW_FILES, _COUNTING_SHARE = 200, 0.05

_roots: dict[tuple[settings.Settings, int], str] = {}


def root() -> str:
    key = (settings.current(), os.geteuid())
    if key not in _roots or not system.access(_roots[key], os.W_OK):
        _roots[key] = _choose()
    return _roots[key]


def folder(name: str) -> str:
    return make_folder(join(root(), name))


def make_folder(path: str) -> str:
    if not system.access(path, os.F_OK):
        with ignoring(errno.EEXIST):
            mkdir(path, 0o700)
    return path


def mkdir(path: str, mode: int) -> None:
    """A folder that its owner can use, whatever the job's umask. Many mounts have no chmod to put that right."""
    strict = umask()
    if strict is None or not strict & 0o700:
        return system.mkdir(path, mode)
    try:
        system.umask(strict & 0o077)
        system.mkdir(path, mode)
    finally:
        system.umask(strict)


def umask() -> int | None:
    """Not from os.umask, which can only be read by changing it under the job's other threads."""
    found = (attempt(mounts.read_file, "/proc/self/status") or b"").partition(b"Umask:")[2].split(None, 1)
    return int(found[0], 8) if found else None


def make_folders(path: str) -> None:
    for each in reversed(folders_up(path, "/")):
        if not system.access(each, os.F_OK):
            with ignoring(errno.EEXIST):
                mkdir(each, 0o777)


def is_root(path: str) -> bool:
    """Whether it is a scratch folder, as opposed to a user's folder with such a name."""
    return path in _roots.values() or path in existing_roots()


def free_bytes() -> int:
    """The room on the disk, or what is left of FSSHIM_SCRATCH_LIMIT if that is less."""
    space = system.statvfs(root())
    free, limit = space.f_bavail * space.f_frsize, settings.current().scratch_limit
    return free if limit is None else min(free, max(limit - _usage.at_most(limit, free), 0))


class _Usage:
    """The bytes in this user's scratch. Counting visits every file, so it is spared while the limit is far away."""

    def __init__(self) -> None:
        self._counted, self._free_then, self._until = 0, 0, 0.0

    def at_most(self, limit: int, free: int) -> int:
        # What scratch has gained since the count, the disk has lost, unless others have freed as much.
        estimate = self._counted + max(self._free_then - free, 0)
        if system.now() < self._until and estimate < limit / 2:
            return estimate
        started = system.now()
        sizes = dict(file for path in existing_roots() for file in _sizes_below(path))
        self._counted, self._free_then = sum(sizes.values()), free
        self._until = system.now() + (system.now() - started) / _COUNTING_SHARE if len(sizes) > _FEW_FILES else 0.0
        return self._counted


_usage = _Usage()


def _sizes_below(folder: str) -> Iterator[tuple[tuple[int, int], int]]:
    """By device and inode, since a copy can have two names. Other processes delete files meanwhile."""
    for name in attempt(system.listdir, folder) or ():
        found = attempt(system.lstat, join(folder, name))
        if found and stat.S_ISDIR(found.st_mode):
            yield from _sizes_below(join(folder, name))
        elif found:
            yield (found.st_dev, found.st_ino), found.st_blocks * 512


def load(path: str) -> Any:
    """The JSON in a scratch file, or None if it is missing or was cut short by a crash."""
    try:
        return json.loads(mounts.read_file(path))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def save(path: str, value: Any) -> None:
    """Replace a scratch file in one step. The caller keeps other writers out."""
    with _io.open(f"{path}.new", "wb") as file:
        file.write(json.dumps(value).encode())
    system.replace(f"{path}.new", path)


def remove_tree(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not system.access(path, os.R_OK | os.W_OK):
            system.chmod(path, 0o700)
        for entry in list(system.scandir(path)):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(entry.path)
            else:
                system.unlink(entry.path)
        system.rmdir(path)


def _choose() -> str:
    wanted = settings.current().scratch
    for candidate in settings.scratch_candidates():
        try:
            path = scratch_roots.private_folder_in(candidate)
            if not scratch_roots.is_healthy(path):
                raise OSError(errno.EINVAL, "it is not on a healthy local disk")
            if candidate == wanted:
                make_folders(candidate)
            if not scratch_roots.is_private(make_folder(path)):
                raise OSError(errno.EPERM, f"{path} is not private to this user")
            return path
        except OSError as problem:
            if problem.errno is None:
                raise
            if candidate == wanted:
                report.notice(wanted, "scratch", f"cannot be FSSHIM_SCRATCH ({problem.strerror}); using the default")
    raise report.error(errno.ENOSPC, "found no local folder for copies; set FSSHIM_SCRATCH to one")

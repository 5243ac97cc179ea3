"""Telling whether two mounts of this host show one store. Their lines in the mount table may be the same either way."""

from __future__ import annotations

import errno
import os

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname, is_within, join
from ..filesystem import deleting, hidden, host, kinds, mounts, probe, unfinished

_LAG_SECONDS = 0.5

_compared: dict[tuple[str, ...], bool] = {}


def is_another_store(other: mounts.Mount, path: str) -> bool:
    """Than the one that `path` is on. False unless it can be shown."""
    ours = mounts.mount_of(path)
    pair = (ours.id, ours.device, other.id, other.device)
    if pair not in _compared and is_within(ours.relative(path), other.root):
        _compared[pair] = _differ(path, join(other.point, ours.relative(path)[len(other.root) :].lstrip("/")))
    return _compared.get(pair, False)


def _differ(first: str, second: str) -> bool:
    if any(kinds.has(path, kinds.Quirk.NAMES_COME_FROM_LISTING) for path in (first, second)):
        return mounts.mount_of(first).source != mounts.mount_of(second).source
    for here, there in (first, second), (second, first):
        with ignoring():  # one of them may be read-only
            if system.access(dirname(here), os.W_OK) and not probe.missing(here, "unlink"):
                return _new_file_stays_missing(dirname(here), dirname(there))
    return False


def _new_file_stays_missing(here: str, there: str) -> bool:
    """Its name has never been asked for, so no cache can answer."""
    name = f"{hidden.LOCK_PREFIX}{host.new_token()}"
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        unfinished.with_file(join(here, name), flags, 0o666, lambda descriptor: system.write(descriptor, b"\n"))
        system.sleep(_LAG_SECONDS)  # a first look that came too early would be remembered
        with ignoring(errno.ENOENT):
            system.lstat(join(there, name))
            return False
        return True
    finally:
        attempt(deleting.delete, join(here, name))

"""Making a mount forget what it cached before a lock was granted, since the last holder may be on another host."""

from __future__ import annotations

from ..base import system
from ..base.errors import attempt
from ..base.pathnames import dirname
from ..filesystem import kinds, mounts
from . import choice

_NAMES_PER_REQUEST = 5000

_large_folders: set[str] = set()


def refresh(path: str, mount: mounts.Mount, family: str) -> None:
    folder = dirname(path)
    if kinds.has(path, kinds.Quirk.LISTING_RENEWS_FILES) and family != choice.PUBLISH and folder not in _large_folders:
        # Only a listing renews gcsfuse's own cache. That covers the files beside the lock, which it usually guards.
        if len(attempt(system.listdir, folder) or ()) > _NAMES_PER_REQUEST:
            _large_folders.add(folder)
    if not mount.local:
        mounts.refresh(path)

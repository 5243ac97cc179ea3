"""The file_system sharing strategy. Its manager is a C++ program that makes a socket in TMPDIR."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from ...base import late, report, system
from ...base.patcher import Patcher
from ...filesystem import mounts

if TYPE_CHECKING:
    from ...filesystem import probe
else:
    probe = late.Module("fsshim.filesystem.probe")

_has_manager = False


def apply(storage: Any, patcher: Patcher) -> None:
    for owner, name in ("_StorageBase", "_new_shared"), ("UntypedStorage", "_share_filename_cpu_"):
        if name in vars(getattr(storage, owner, object)):  # older releases have neither
            patcher.wrap(getattr(storage, owner), name, _share)


def _share(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The mount is asked beforehand, because torch can spin for ever in a second try at starting the manager."""
    global _has_manager
    sharing = sys.modules.get("torch.multiprocessing")
    if _has_manager or not sharing or sharing.get_sharing_strategy() != "file_system":
        return wrapped(*args, **kwargs)
    temporary = os.environ.get("TMPDIR", "")
    target = temporary and mounts.locate(f"{temporary}/manager.sock")
    if not target or not late.load(probe) or not probe.missing(target, "socket"):
        _has_manager = True
        return wrapped(*args, **kwargs)
    report.fallback(mounts.label(target), "socket", f"{report.lacking(['socket'])}; using a local disk")
    try:
        # Only until the manager has started, and not in os.environ, where the job would see it.
        os.putenv("TMPDIR", "/tmp" if system.access("/tmp", os.W_OK) else "/dev/shm")
        storage = wrapped(*args, **kwargs)
    finally:
        os.putenv("TMPDIR", temporary)
    _has_manager = True
    return storage

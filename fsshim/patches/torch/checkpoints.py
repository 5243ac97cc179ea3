"""torch.distributed.checkpoint, where each rank writes its own shards and nobody checks that they meet.

The coordinator is told every shard's name, so it only has to look. It does not raise: a job may gather them later.
"""

from __future__ import annotations

import os
from typing import Any

from ...base import report, system
from ...base.errors import attempt
from ...base.patcher import Patcher
from ...base.pathnames import join
from ...filesystem import mounts

# For a mount's cache, and for another host's upload.
_WAIT_SECONDS = 10.0
_MOST_NAMES = 8

# Mount points on which waiting has not helped, so that later saves are not held up.
_waited_in_vain: set[str] = set()


def apply(filesystem: Any, patcher: Patcher) -> None:
    patcher.wrap(getattr(filesystem, "_FileSystemWriter", filesystem.FileSystemWriter), "finish", _finish)


def _finish(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    returned = wrapped(*args, **kwargs)
    results = args[1] if len(args) > 1 else kwargs.get("results", ())
    shards = {getattr(result.storage_data, "relative_path", None) for of_rank in results for result in of_rank}
    folder = attempt(mounts.real_path, writer.path)
    # The writer also serves URLs, whose metadata is not in a folder here.
    if folder and system.access(join(folder, ".metadata"), os.F_OK):
        unseen = _unseen(folder, sorted(filter(None, shards)))
        if unseen:
            more = f" and {len(unseen) - _MOST_NAMES} more" * (len(unseen) > _MOST_NAMES)
            report.alarm(
                f"the checkpoint in {folder} will not load: the coordinator cannot see "
                f"{', '.join(unseen[:_MOST_NAMES])}{more}, which other ranks wrote. Save to a folder that all ranks "
                "share, or copy those files here from the other hosts before they are released"
            )
    return returned


def _unseen(folder: str, names: list[str]) -> list[str]:
    mount = mounts.mount_of(folder)
    for _ in system.attempts(0 if mount.local or mount.point in _waited_in_vain else _WAIT_SECONDS, longest_pause=2):
        listed = set(attempt(system.listdir, folder) or ())
        names = [name for name in names if name not in listed and not _exists(join(folder, name))]
        if not names:
            return names
    _waited_in_vain.add(mount.point)
    return names


def _exists(path: str) -> bool:
    mounts.refresh(path)
    return system.access(path, os.F_OK)

"""`fsshim.stage`: staging for libraries that have no patch."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Iterator

from ... import report, settings

_NEEDED = ("flock", "fcntl", "append", "write-after-fsync", "mmap")


@contextlib.contextmanager
def stage(path: settings.AnyPath) -> Iterator[str]:
    name = os.fsdecode(path)
    if os.name != "posix":
        yield name
        return
    from ...filesystem import mounts, probe
    from .. import locks, view
    from .trees import StagedFolder

    settings.current()  # raises for a bad one
    # A missing folder is reported now, and not after hours of work on the copy.
    os.stat(os.path.dirname(name.rstrip("/")) or ".")
    target = mounts.locate(name, for_locks=True)
    lacks = probe.missing(target, *probe.IN_PLACE, *probe.RENAMING, *_NEEDED) if target else []
    if not target or not lacks:
        yield name
        return
    mount = mounts.mount_of(target)
    report.fallback(mount.point, "stage", f"{report.lacking(lacks)}; stage() works locally and then copies")
    # Writers of one folder need not wait for each other: each publishes only what it changed.
    is_folder = os.path.isdir(target)
    lock = locks.Lock(target, locks.FLOCK)
    if not is_folder and not lock.acquire(wait=False, patient=True):
        raise report.error(errno.EAGAIN, "another writer has it open", name)
    try:
        view.bring_mount_up_to_date(target)
        parent, leaf = (target, "") if is_folder else os.path.split(target)
        staged = StagedFolder(parent)
        try:
            staged.fetch(leaf)
            yield os.path.join(staged.data, leaf) if leaf else staged.data
            lock.confirm()
        except BaseException:
            staged.abandon(keep=True)
            raise
        staged.publish()
    finally:
        lock.release()

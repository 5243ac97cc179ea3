"""`fsshim.stage`: staging for libraries that have no patch."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
from typing import Iterator

from ..base import report, settings, system
from ..base.pathnames import dirname, join, split
from ..copies import takeover

_NEEDED = ("flock", "fcntl", "append", "write-after-fsync", "mmap")


@contextlib.contextmanager
def stage(path: settings.AnyPath) -> Iterator[str]:
    name = os.fsdecode(path)
    if os.name != "posix":
        yield name
        return

    from .. import locks
    from ..calls import links
    from ..copies.trees import FolderTransaction
    from ..filesystem import mounts, probe

    settings.current()  # raises for a bad one
    # A missing folder is reported now, and not after hours of work on the copy.
    os.stat(dirname(name.rstrip("/")) or ".")
    target = mounts.locate(name, for_locks=True)
    lacks = probe.missing(target, *probe.IN_PLACE, *probe.RENAMING, *_NEEDED) if target else []
    if not target or not lacks:
        yield name
        return
    mount = mounts.mount_of(target)
    report.fallback(mounts.label(target), "stage", f"{report.lacking(lacks)}; stage() works locally and then copies")
    # Writers of one folder need not wait for each other: each publishes only what it changed.
    is_folder = os.path.isdir(target)
    lock = locks.Lock(target, locks.FLOCK)
    if not is_folder and not lock.acquire(wait=False, patient=True):
        raise report.error(errno.EAGAIN, "another writer has it open", name)
    try:
        takeover.bring_mount_up_to_date(target)
        parent, leaf = (target, "") if target == mount.point else split(target)
        staged = FolderTransaction(parent)
        try:
            staged.fetch(leaf)
            for companion in _companions(parent, leaf):
                try:
                    staged.fetch(companion)
                except (FileNotFoundError, PermissionError):  # gone, or somebody else's; it is never overwritten
                    with contextlib.suppress(FileNotFoundError):
                        system.unlink(join(staged.local, companion))
            if not os.access(parent, os.W_OK):
                os.chmod(staged.local, 0o500)  # so that the block fails at once, as it would have
            yield join(staged.local, leaf).rstrip("/") + "/" * name.endswith("/")
            lock.confirm()
        except BaseException:
            staged.discard()
            raise
        for link, text in staged.commit().items():
            source = join(dirname(link), text)
            if probe.missing(link, "symlink") and (obstacle := links.obstacle_to_copying("symlink", source, link)):
                raise report.error(errno.EOPNOTSUPP, f"{mount.point} {report.lacking(['symlink'])}; {obstacle}", link)
            staged.make_way(link)
            links.link("symlink", source, link, functools.partial(system.symlink, text, link))
    finally:
        lock.release()


def _companions(folder: str, leaf: str) -> list[str]:
    """The files that libraries keep beside the name that they are given."""
    pattern = re.compile(re.escape(leaf) + r"(\.(?!conflict-|recovered-|partial-).+|-journal|-wal|-shm|-lock)")
    names = filter(pattern.fullmatch, os.listdir(folder) if leaf else ())
    return [name for name in names if os.path.isfile(join(folder, name))]

"""What a process sees of a folder: its own pending writes at once, and none of fsshim's work files."""

from __future__ import annotations

import contextlib
import errno
import os
import posix
from stat import ST_SIZE
from typing import Any, Callable, Iterator

from .. import report
from ..errors import ignoring
from ..filesystem import deleting, hidden, kinds, mounts, probe, scratch
from ..pathnames import is_within, join
from ..publishing import recovery
from ..staging import attaching, entries, pending, streams
from ..staging.copies import Copy
from . import locking


def stat(target: str, native: Callable[[], os.stat_result], found: os.stat_result | None) -> os.stat_result:
    """`found` is what the mount said, or None if the name is missing there."""
    with ignoring():  # a question is answered even if interrupted work cannot be finished
        if recovery.settle(target, glance=found is not None):
            found = None
    if entries.indexed_folder(target):
        with ignoring(), attaching.existing(target, raise_failure=False) as staged:
            if staged:
                return posix.stat(staged[0].local(staged[1]))
        found = None
    found = found or native()
    with ignoring():  # another thread closed it
        if not found.st_size and (size := max(map(streams.written_size, streams.of(target)), default=0)):
            fields: Any = found.__reduce__()[1]
            numbered, named = fields
            return os.stat_result((*numbered[:ST_SIZE], size, *numbered[ST_SIZE + 1 :]), named)
    return found


def listdir(folder: str, native: Callable[[], list[Any]]) -> list[Any]:
    names = native()
    if hidden.WORK_FOLDER in map(os.fsdecode, names) and settle_quietly(folder):
        names = native()
    return [name for name in names if not hidden.is_hidden(os.fsdecode(name))]


class Listing:
    """os.scandir's iterator."""

    def __init__(self, folder: str, native: Callable[[], Any]) -> None:
        settle_quietly(folder)
        self._folder, self._entries = folder, native()

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Any:
        for entry in self._entries:
            name = os.fsdecode(entry.name)
            if not hidden.is_hidden(name):
                target = join(self._folder, name)
                is_pending = streams.of(target) or (pending.watches and entries.indexed_folder(target))
                return _PendingEntry(entry, target) if is_pending else entry
        raise StopIteration

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _PendingEntry:
    def __init__(self, entry: os.DirEntry[Any], target: str) -> None:
        self._entry, self._target = entry, target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self._entry.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return stat(self._target, self._entry.stat, None)


def unlink(target: str, native: Callable[[], None]) -> None:
    """Handles that are open go on working on their copy, as they would on a deleted file."""
    recovery.settle(target)
    if streams.of(target):
        with ignoring():  # deleting must work even when scratch is full
            attaching.take_over(target)
    try:
        _unlink(target, native)
    except OSError as error:
        if not deleting.may_be_open(target, error):
            raise
        attaching.take_over(target)
        attaching.take_over_readers(target)
        _unlink(target, lambda: deleting.delete(target, native))


def _unlink(target: str, native: Callable[[], None]) -> None:
    with locked_copies(target) as copies:
        try:
            native()
        except FileNotFoundError:
            if not any(record.base is None for _, record in copies):
                raise
        except OSError as error:
            if error.errno in probe.UNSUPPORTED and not mounts.is_folder(target) and probe.missing(target, "unlink"):
                mount = mounts.mount_of(target)
                advice = kinds.kind_of(mount).advice or "have it mounted with the right to delete"
                report.explained(error, f"{mount.point} {report.lacking(['unlink'])}; {advice}")
            raise
        for copy, record in copies:
            retarget(copy, record, None)


def rmdir(folder: str, native: Callable[[], None]) -> None:
    try:
        native()
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        locking.sweep()
        settle_quietly(folder)
        try:
            hidden.remove_folder(folder)
        except OSError:
            raise error from None


def bring_mount_up_to_date(path: str) -> None:
    """For code that reads `path`, or files below it, from the mount by means that no patch sees."""
    recovery.settle(path, inside=True)
    attaching.finish_uploads(path)
    with locked_copies(path) as copies:
        publish_all(copies)


def publish_all(copies: list[tuple[Copy, entries.Record]]) -> None:
    for copy, record in copies:
        pending.raise_failure(record.target)
        if not copy.is_written_by_library() and (copy.is_open(record) or copy.is_whole(record)):
            pending.publish(copy, record)


@contextlib.contextmanager
def locked_copies(*paths: str) -> Iterator[list[tuple[Copy, entries.Record]]]:
    """Lock and yield every copy in use, by any process of this user, of `paths` or of files below them."""

    def is_wanted(record: entries.Record | None) -> bool:
        if not record or not record.target or record.is_tree or record.state:
            return False
        return any(is_within(record.target, path) for path in paths)

    copies = [Copy(folder) for root in scratch.existing_roots() for folder in sorted(entries.all_folders(root))]
    with contextlib.ExitStack() as stack:
        locked = [(copy, stack.enter_context(copy.locked())) for copy in copies if is_wanted(copy.read())]
        yield [(copy, record) for copy, record in locked if record and is_wanted(record)]


def retarget(copy: Copy, record: entries.Record, target: str | None) -> None:
    """The file has a new name, or none."""
    pending.failures.pop(str(record.target), None)
    was_shared = entries.indexed_folder(str(record.target)) == copy.folder
    copy.unindex(record)
    record.target = target
    copy.save(record)
    if not pending.retire(copy, record) and target and was_shared:
        copy.index(target)


def settle_quietly(folder: str) -> bool:
    with ignoring():
        return recovery.settle(folder, inside=True)
    return False

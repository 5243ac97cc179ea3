"""Staging for a native library, which opens the file by name and writes it from C."""

from __future__ import annotations

import os
import posix
import re
import time
from typing import Callable, ContextManager

from .. import report
from ..errors import ignoring
from ..filesystem import deleting, mounts, probe
from ..pathnames import join, split
from ..publishing import recovery
from . import attaching, entries, pending
from .copies import Copy
from .trees import StagedFolder

# Stands in for a measurement until the first publish, so that a flush just before the close is not a second copy.
_GUESSED_BYTES_PER_SECOND = 50 << 20
_NEW_SECONDS = 1.0


class StagedFile:
    """Give the library `local` in place of `target`, and call `close` once the library has closed it."""

    def __init__(self, target: str, copy: Copy, record: entries.Record, writing: bool) -> None:
        self.target = target
        self.local = copy.local(record)
        self._copy = copy
        self._writing = writing
        self._process = os.getpid()
        self._is_alone = not copy.is_open(record) and record.published_at == 0
        self._pin = copy.library_pin(writing)
        self._opened_at = time.monotonic()
        self._closed = False

    @classmethod
    def for_writing(cls, target: str, flags: int) -> StagedFile:
        """`flags` are O_CREAT, O_EXCL and O_TRUNC, with open(2)'s errors. A new `local` exists, and is empty.

        With O_TRUNC the library must truncate `local` itself. The old file stays on the mount until a publish.
        """
        with attaching.attach(target, flags, entries.UPDATE) as (copy, record):
            return cls(target, copy, record, writing=True)

    @classmethod
    def for_reading(cls, target: str) -> StagedFile | None:
        """The copy, if one is ahead of the mount. Otherwise the mount is ready to be read."""
        recovery.settle(target)
        with attaching.existing(target) as found:
            return cls(target, *found, writing=False) if found else None

    def flush(self, snapshot: Callable[[], ContextManager[object]] | None, is_minor: bool = False) -> None:
        """Publish `local`, which is consistent now; or, if that would take too much of the running time, soon.

        The timer then enters `snapshot()`, which must make `local` consistent and keep it so. Without one, it
        publishes only if the library has written nothing since. A flush that `is_minor` waits while the file is new.
        """
        if self._is_ours() and self._writing:
            with self._copy.locked() as record:
                if record:
                    pending.raise_failure(record.target)
                    watch = pending.watch(self._copy, record, writing=True)
                    size = posix.stat(self.local).st_size
                    if not record.published_at and size > _GUESSED_BYTES_PER_SECOND / 50:
                        record.published_at, record.publish_seconds = self._opened_at, size / _GUESSED_BYTES_PER_SECOND
                        self._copy.save(record)
                    is_new = time.monotonic() < self._opened_at + _NEW_SECONDS
                    is_due = pending.is_due(self._copy, record) and not (is_minor and is_new)
                    watch.snapshot = None if is_due else snapshot
                    watch.flushed = None if is_due or snapshot else entries.backdate(self.local)
                    if is_due:
                        pending.publish(self._copy, record)

    def close(self) -> None:
        if self._unpin():
            if self._writing:
                pending.closed(self._copy)
            else:
                self._retire()

    def abandon(self) -> None:
        """The library failed, and `local` may be half written. The mount keeps what it has."""
        if self._unpin():
            with self._copy.locked() as record:
                if record and self._writing and not self._copy.is_open(record):
                    if self._is_alone or not self._copy.is_dirty(record):
                        self._copy.remove(record)
                    else:
                        self._copy.set_aside(record, entries.TORN)
                    if record.target and record.base == (0, None, None):
                        with ignoring():
                            deleting.delete(record.target)

    def _retire(self) -> None:
        with self._copy.locked() as record:
            if record and record.access != entries.APPEND:
                pending.retire(self._copy, record)

    def _is_ours(self) -> bool:
        return self._process == os.getpid() and not self._closed

    def _unpin(self) -> bool:
        if not self._is_ours():
            return False
        self._closed = True
        watch = pending.watches.get(self._copy.folder)
        if watch and self._writing:
            watch.snapshot = watch.flushed = None
        self._pin.close()
        return True


class StagedGroup:
    """Like StagedFile, for the files beside `target` whose names match `members`. Only `close` publishes."""

    def __init__(self, target: str, members: str, writing: bool = True) -> None:
        self._writing, self._closed = writing, False
        parent, leaf = split(target)
        remark = "cannot take a library's own way of writing or locking; its files are used through local copies"
        report.fallback(mounts.mount_of(target).point, "staging", remark)
        self._folder = StagedFolder(parent)
        self.local = join(self._folder.data, leaf)
        try:
            for name in filter(re.compile(members).fullmatch, posix.listdir(parent)):
                self._folder.fetch(name)
        except BaseException:
            self.abandon()
            raise

    def close(self) -> None:
        if self._writing:
            self._closed = True
            self._folder.publish()
        self.abandon()

    def abandon(self) -> None:
        if not self._closed:
            self._closed = True
            self._folder.abandon()


def needs_staging(target: str, *also_needed: str) -> bool:
    """Whether a library that writes in place, and perhaps needs more capabilities, must work on a copy."""
    return bool(probe.missing(target, *probe.IN_PLACE, *also_needed) or entries.indexed_folder(target))

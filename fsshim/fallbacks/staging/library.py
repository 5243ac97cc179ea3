"""Staging for a native library, which opens the file by name and writes it from C."""

from __future__ import annotations

import contextlib
import os
import posix
from typing import Callable, ContextManager

from ...filesystem import probe
from .. import recovery
from . import attaching, entries, pending
from .copies import Copy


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

    def flush(self, snapshot: Callable[[], ContextManager[object]]) -> None:
        """Publish `local`, which is consistent now; or, if that would take too much of the running time, soon.

        The timer then enters `snapshot()`, which must make `local` consistent and keep it so.
        """
        if self._is_ours() and self._writing:
            with self._copy.locked() as record:
                if record:
                    pending.raise_failure(record.target)
                    watch = pending.watch(self._copy, record, writing=True)
                    watch.snapshot = None if pending.is_due(self._copy, record) else snapshot
                    if watch.snapshot is None:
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
                        with contextlib.suppress(OSError):
                            posix.unlink(record.target)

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
            watch.snapshot = None
        self._pin.close()
        return True


def needs_staging(target: str, *also_needed: str) -> bool:
    """Whether a library that writes in place, and perhaps needs more capabilities, must work on a copy."""
    return bool(probe.missing(target, *probe.IN_PLACE, *also_needed) or entries.indexed_folder(target))

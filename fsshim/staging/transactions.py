"""Staging for a native library, which opens a file by name and writes it from C: begin, then commit or discard."""

from __future__ import annotations

import os
import posix
from typing import Callable

from .. import report, runtime
from ..errors import attempt
from ..filesystem import deleting, host, probe
from ..publishing import recovery
from . import attaching, entries, pending
from .copies import TORN, Copy
from .entries import Ledger
from .trees import FolderTransaction as FolderTransaction

# Stands in for a measurement until the first publish, so that a flush just before the close is not a second upload.
_GUESSED_BYTES_PER_SECOND = 50 << 20
_SMALL_FILE = 1 << 20
_NEW_SECONDS = 1.0


class CopyReader:
    """Keeps `local`, a copy that is ahead of the mount, for as long as a library reads it."""

    def __init__(self, target: str, copy: Copy, ledger: Ledger) -> None:
        self.target, self.local = target, copy.local(ledger)
        self._copy, self._process = copy, runtime.process.id
        self._descriptor: int | None = copy.open(ledger, os.O_RDONLY)

    def commit(self) -> None:
        if self._is_ours():
            self._let_go()
            with self._copy.locked() as ledger:
                if ledger and ledger.access != entries.APPEND:
                    self._copy.retire(ledger)

    def discard(self) -> None:
        self.commit()

    def _is_ours(self) -> bool:
        return self._process == runtime.process.id and self._descriptor is not None

    def _let_go(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None and attaching.copy_behind(descriptor):  # else the job has closed it for us
            pending.closing(self._copy, descriptor)
            posix.close(descriptor)


class FileTransaction(CopyReader):
    """Give the library `local` in place of `target`. Until `commit`, the mount keeps what it has.

    `flags` are O_CREAT, O_EXCL and O_TRUNC, with open(2)'s errors. A new `local` exists, and is empty. With O_TRUNC
    the library must truncate `local` itself. As a context manager it commits, or discards if the block raises.
    """

    def __init__(self, target: str, flags: int) -> None:
        self._pin: host.HostLock | None = None
        self._began_at = runtime.now()
        self._is_ended = False
        with attaching.attach(target, flags, entries.UPDATE) as (copy, ledger):
            super().__init__(target, copy, ledger)
            try:
                self._is_placeholder = ledger.base is not None and not ledger.base.size and bool(flags & os.O_CREAT)
                self._is_shared = copy.is_written(ledger)
                if not copy.is_written_by_library():
                    copy.start_changing(ledger, entries.UPDATE)
                if not posix.stat(self.local).st_size and not ledger.synced:
                    ledger.synced = entries.backdate(self.local)  # so that a kill now does not empty the file
                    copy.save(ledger)
                self._pin = copy.library_pin()
            except BaseException:
                self._let_go()
                raise

    def __enter__(self) -> FileTransaction:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.discard() if kind else self.commit()

    def flush(self, again: Callable[[], object] | None = None, is_minor: bool = False) -> None:
        """Publish `local`, which is whole now; or, if that would take too much of the running time, soon.

        `again` has the library flush once more, for an fsync. A flush that `is_minor` waits while the file is new.
        """
        if not self._is_ours():
            return
        with self._copy.locked() as ledger:
            if ledger:
                pending.raise_failure(ledger.target)
                size = posix.stat(self.local).st_size
                if not ledger.publish_seconds and size > _SMALL_FILE:
                    ledger.publish_seconds = size / _GUESSED_BYTES_PER_SECOND
                    self._copy.save(ledger)
                if self._copy.is_due(ledger) and not (is_minor and runtime.now() < self._began_at + _NEW_SECONDS):
                    self._copy.publish(ledger)
                else:
                    self._copy.mark_flushed(ledger)
                    pending.entrust(self._copy, ledger)
                    pending.watches[self._copy.folder].flush = again

    def is_flush_due(self) -> bool:
        """Whether a flush that was put off has waited long enough."""
        ledger = self._copy.read() if self._is_ours() and self._copy.has_flush_waiting() else None
        return ledger is not None and self._copy.is_due(ledger)

    def commit(self) -> None:
        """The library has closed the file. It can be called again if it was interrupted."""
        if self._process == runtime.process.id and not self._is_ended:
            self._unpin()
            try:
                pending.closed(self._copy)
            except OSError as error:
                self._is_ended = error.errno is not None
                raise
            self._is_ended = True

    def discard(self) -> None:
        """The library failed, and `local` may be half written. What it holds is kept, and named."""
        if self._process != runtime.process.id or self._is_ended or not self._pin:
            return
        with self._copy.locked() as ledger:
            if ledger and ledger.target and not self._is_shared:
                attempt(self._copy.publish_flushed, ledger)
                has_data = self._copy.is_dirty(ledger) and posix.stat(self.local).st_size > 0
                if has_data:
                    self._copy.set_aside(ledger, TORN)
                    report.alarm(f"{ledger.target} was not published; what was written is kept in {self.local}")
                self._unpin()
                if not has_data and not self._copy.is_open(ledger):
                    self._copy.remove(ledger)
                if self._is_placeholder and ledger.base and not ledger.base.size and self._copy.is_current(ledger):
                    attempt(deleting.delete, ledger.target)
        self._unpin()
        self._is_ended = True

    def _unpin(self) -> None:
        watch = pending.watches.get(self._copy.folder)
        if watch:
            watch.flush = None
        self._let_go()
        if self._pin:
            self._pin.close()
            self._pin = None


def reader_of(target: str) -> CopyReader | None:
    """The copy, if one is ahead of the mount. Otherwise the mount is ready to be read."""
    recovery.settle(target)
    with attaching.existing(target) as found:
        return CopyReader(target, *found) if found else None


def needs_staging(target: str, *also_needed: str) -> bool:
    """Whether a library that writes in place, and perhaps needs more capabilities, must work on a copy."""
    # One lack settles it, so the mount is asked no further.
    needed = (*probe.IN_PLACE, *also_needed)
    is_known = any(probe.known(target, name) is False for name in needed)
    return is_known or bool(entries.indexed_folder(target) or probe.missing(target, *needed))

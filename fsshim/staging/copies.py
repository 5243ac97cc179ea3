"""The local copy of one file. Every open of that file by this user, in any process, shares it."""

from __future__ import annotations

import errno
import os
import posix
import stat
import time

from .. import locks, report
from ..filesystem import host, probe, scratch, versions
from ..pathnames import join
from ..publishing import recovery, transfer
from ..publishing import uploads as publishing
from ..publishing.transfer import Piece
from . import entries
from .entries import APPEND, UPDATE, Entry, Record

# Each open description locks a byte far beyond any data. The kernel then knows when the last one is gone,
# whether it was closed from C, duplicated, mapped or passed to a child.
_PIN_RANGE = 1 << 56
_READERS = 1 << 62
_APPENDERS = _READERS + _PIN_RANGE
_UPDATERS = _APPENDERS + _PIN_RANGE


class Conflict(OSError):
    """The file on the mount changed, so the copy was published beside it."""


def conflict_error(target: str, kept_as: str) -> Conflict:
    text = f"it changed while this process had it open, and stays as it is; this process's version is {kept_as}"
    return Conflict(*report.error(errno.ESTALE, text).args, target)


class Copy(Entry):
    def local(self, record: Record) -> str:
        return join(self.data, record.name)

    def open(self, record: Record, flags: int) -> int:
        reading = flags & os.O_ACCMODE == os.O_RDONLY
        descriptor = posix.open(self.local(record), flags & ~(os.O_CREAT | os.O_EXCL))
        kind = _READERS if reading else _APPENDERS if flags & os.O_APPEND else _UPDATERS
        pin = kind + int.from_bytes(os.urandom(7), "big")
        host.lock_byte(descriptor, pin, shared=reading)
        return descriptor

    def library_pin(self, writing: bool) -> host.HostLock:
        """For a library that opens the copy by name, with descriptors that we never see."""
        pin = host.HostLock(self.table)
        pin.acquire(f"{'writing' if writing else 'reading'} {self.folder}", shared=True)
        return pin

    def is_written_by_library(self) -> bool:
        return host.is_held(f"writing {self.folder}", self.table)

    def is_written(self, record: Record) -> bool:
        return host.is_locked(self.local(record), _APPENDERS, 2 * _PIN_RANGE) or self.is_written_by_library()

    def is_updated(self, record: Record) -> bool:
        """Whether it has a writer that can do more than append."""
        return host.is_locked(self.local(record), _UPDATERS, _PIN_RANGE) or self.is_written_by_library()

    def is_open(self, record: Record) -> bool:
        is_read = host.is_locked(self.local(record), _READERS, _PIN_RANGE)
        return is_read or self.is_written(record) or host.is_held(f"reading {self.folder}", self.table)

    def is_only_user(self, descriptor: int) -> bool:
        """A description's own pin does not show to itself."""
        is_pinned = host.is_locked_by_other(descriptor, _READERS, 3 * _PIN_RANGE)
        return not is_pinned and not self.is_written_by_library()

    def is_dirty(self, record: Record, thorough: bool = True) -> bool:
        if record.target is None or record.state:
            return False
        found = posix.stat(self.local(record))
        if record.synced is None or found.st_size != record.synced[0]:
            return True
        if record.access == APPEND:
            return False
        if found.st_mtime_ns != record.synced[1]:
            return True
        if thorough and record.checksum is not None:
            return versions.checksum(self.local(record), found.st_size) != record.checksum
        return False

    def is_whole(self, record: Record) -> bool:
        """Whether it can be published without its writers' say."""
        if self.is_written_by_library():
            return False
        if record.access != UPDATE:
            return True
        return not self.is_updated(record) and not self.lost_a_writer(record) and record.boot == host.boot()

    def escalate(self, record: Record, access: str) -> None:
        order = (APPEND, entries.STREAM, UPDATE)
        if order.index(access) > order.index(record.access):
            if record.access == APPEND and access == UPDATE:
                self.publish(record)  # or a kill during the update would cost rows that were complete
            if record.access == APPEND and not self.is_dirty(record):
                record.synced = entries.backdate(self.local(record))
            record.access = access
            # Whoever died before now left nothing half done.
            record.writers = [token for token in record.writers if host.is_held(token, self.table)]
            self.save(record)

    def relax(self, record: Record) -> None:
        """Once the mount has an update, a log that is still open goes back to being only appended to."""
        if record.access != APPEND and record.checksum is None and record.name != entries.REPLICA:
            if record.synced and not self.is_updated(record) and not self.is_dirty(record):
                record.access = APPEND
                self.save(record)

    def fetch(self, record: Record, size: int | None = None) -> None:
        """Fill the copy from the mount. With `size`, only that much, as others are already writing beyond it."""
        target, local = str(record.target), self.local(record)
        found = posix.stat(target)
        wanted = found.st_size if size is None else size
        entries.fetch({local: Piece(target, 0, wanted)}, target)
        if size is None:
            posix.truncate(local, wanted)
        posix.chmod(local, stat.S_IMODE(found.st_mode) | 0o600)
        record.base = versions.with_checksum(versions.Version(wanted, found.st_mtime_ns), local)
        record.synced = [wanted, entries.backdate(local, found.st_mtime_ns)[1]]
        record.diverged = False
        if record.checksum is not None:
            record.checksum = versions.checksum(local, wanted)
        self.save(record)

    def is_current(self, record: Record, thorough: bool = False) -> bool:
        return not record.diverged and versions.matches(str(record.target), record.base, thorough)

    def publish(self, record: Record) -> None:
        """Bring the mount up to date. The caller holds the entry's lock."""
        if not self.is_dirty(record):
            return
        started = time.monotonic()
        target = str(record.target)
        record.require_mounted()
        with recovery.guard(target):
            if record.access == APPEND:
                self._add_rows(record, target)
            else:
                self._replace(record, target)
        record.published_at, record.publish_seconds = time.monotonic(), time.monotonic() - started
        record.expendable = False  # there is now a version worth protecting
        self.save(record)
        if record.target != target:
            raise conflict_error(target, str(record.target))

    def _replace(self, record: Record, target: str) -> None:
        local = self.local(record)
        stamp = entries.backdate(local)
        size = stamp[0]
        checksum = None if record.checksum is None else versions.checksum(local, size)
        now = versions.version_of(target)
        upload = publishing.Upload([Piece(local, 0, size)], target, record.permissions, record.expendable)
        is_current = now is None or self.is_current(record, thorough=True)
        # HDF5 rewrites the header of a file that it may write, even if all that the caller does is read.
        may_be_same = now is not None and now.size == size and not (is_current and record.expendable)
        if may_be_same and versions.same_bytes(local, target, size):
            pass
        elif is_current:
            publishing.publish([upload])
        else:
            conflict = recovery.aside(target, "conflict")
            with recovery.guard(conflict):
                publishing.publish([upload._replace(target=conflict)])
            self.unindex(record)
            record.target = conflict
        record.base = versions.with_checksum(_version_after_writing(str(record.target), size), local)
        record.synced, record.checksum, record.diverged, record.appending = stamp, checksum, False, None
        if entries.stamp(local) != stamp:  # written to meanwhile, so the checksum may not be of what was sent
            record.base = record.base._replace(checksum=None)

    def _add_rows(self, record: Record, target: str) -> None:
        """Add what was appended here to whatever the mount holds now, so that other writers' rows survive."""
        local = self.local(record)
        end = posix.stat(local).st_size
        now = versions.version_of(target)
        size = now.size if now else 0
        start = (record.synced or [0])[0] + self._already_added(record, target, size)
        current = self.is_current(record, thorough=True) and size == start
        record.synced, record.appending = [start, 0], [size, end]
        self.save(record)
        rows = Piece(local, start, end)
        if start >= end:
            pass
        elif now and not probe.missing(target, "append"):
            locks.confirm([target])
            with transfer.Progress(f"appending to {target}", end - start) as progress:
                transfer.send([rows], target, record.permissions, progress, append=True)
        else:
            pieces = [Piece(local, 0, end)] if current else [Piece(target, 0, size), rows] if size else [rows]
            publishing.publish([publishing.Upload(pieces, target, record.permissions)])
        record.base = _version_after_writing(target, size + max(end - start, 0))
        record.synced, record.appending, record.diverged = [end, 0], None, not current
        if current:
            record.base = versions.with_checksum(record.base, local)

    def _already_added(self, record: Record, target: str, size: int) -> int:
        """How much of an interrupted append did arrive."""
        if not record.appending or not record.synced:
            return 0
        before, end = record.appending
        count = min(size - before, end - record.synced[0])
        arrived = count > 0 and versions.same_bytes(target, self.local(record), count, (before, record.synced[0]))
        return count if arrived else 0


class Snapshot(Copy):
    """The same entry, with another file to publish."""

    def local(self, record: Record) -> str:
        return join(self.folder, "snapshot")

    def take(self, record: Record, stamp: list[int]) -> bool:
        """Duplicate the copy, unless it has been written since it had `stamp`."""
        live = super().local(record)
        # With room to spare, or the writer could be the one to run out.
        if entries.stamp(live) != stamp or 2 * stamp[0] > scratch.free_bytes():
            return False
        entries.fetch({self.local(record): Piece(live, 0, stamp[0])}, str(record.target))
        entries.backdate(self.local(record), stamp[1])
        return entries.stamp(live) == stamp


def _version_after_writing(target: str, size: int) -> versions.Version:
    """HDFS finishes a file after close has returned. Until then its size and time are not the final ones."""
    now = versions.version_of(target)
    return now if now and now.size == size else versions.Version(size, None)

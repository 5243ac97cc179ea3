"""The local copy of one file, which every open of that file by this user shares: its states and its transitions.

    CLEAN --write--> CHANGING --close, flush, commit--> WHOLE --publish--> CLEAN --last user goes--> removed
                        |                                 |
                        +--its writer died--> TORN        +--publish failed--> KEPT --recover--> removed

A log, or a file that is written from its start, is WHOLE after every write. The caller holds the entry's lock.
"""

from __future__ import annotations

import errno
import os
from typing import ContextManager

from ..base import report, runtime, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import join
from ..files import streams
from ..filesystem import descriptors, hidden, host, scratch, versions
from ..publish import transfer
from . import entries, liveness, merging, pins
from .entries import APPEND, STREAM, UPDATE, Entry, Ledger

CLEAN, CHANGING, WHOLE = "clean", "changing", "whole"
# An entry in one of these is out of use, and its ledger says so.
TORN, KEPT = "torn", "kept"

# Rows wait this long, and in proportion for a larger file, so that the traffic has a ceiling.
_ROW_SECONDS = 5.0
_SMALL_FILE = 4 << 20
# Notes: a library's last flush that was put off, as the copy's stamp and as a duplicate of its bytes.
_FLUSHED, _SNAPSHOT = "flushed", "snapshot"


class Copy(Entry):
    def local(self, ledger: Ledger) -> str:
        return join(self.data, ledger.name)

    def state(self, ledger: Ledger, thorough: bool = True) -> str:
        if ledger.state:
            return ledger.state
        if not self.is_dirty(ledger, thorough):
            return CLEAN
        if self.is_written_by_library() or (ledger.access == UPDATE and self._has_user(ledger, pins.UPDATES)):
            return CHANGING
        if ledger.access != UPDATE or self.note(_FLUSHED) == entries.stamp(self.local(ledger)):
            return WHOLE
        # Writers that are alive have closed it, from C.
        return WHOLE if self.live_writers(ledger) == ledger.writers and ledger.boot == host.boot() else TORN

    def is_dirty(self, ledger: Ledger, thorough: bool = True) -> bool:
        if ledger.target is None or ledger.state:
            return False
        size, mtime_ns = entries.stamp(self.local(ledger))
        if ledger.synced is None or size != ledger.synced[0]:
            return True
        if ledger.access == APPEND:
            return False
        if mtime_ns != ledger.synced[1]:
            return True
        is_mapped = thorough and ledger.checksum is not None
        return is_mapped and versions.checksum(self.local(ledger), size) != ledger.checksum

    def is_current(self, ledger: Ledger, thorough: bool = False) -> bool:
        """Whether the mount still has what the copy started from."""
        return merging.is_current(ledger, thorough)

    def is_due(self, ledger: Ledger) -> bool:
        """Whether what was put off has waited long enough."""
        wait = runtime.pause_after(ledger.publish_seconds)
        if ledger.access != UPDATE:
            size = system.stat(self.local(ledger)).st_size
            wait = max(wait, (_ROW_SECONDS if ledger.publish_seconds else 1) * max(1, size / _SMALL_FILE))
        return not 0 <= system.now() - ledger.published_at < wait

    # Who uses it

    def is_written_by_library(self) -> bool:
        return host.is_held(f"writing {self.folder}", self.table)

    def is_written(self, ledger: Ledger) -> bool:
        return self._has_user(ledger, pins.APPENDS) or self.is_written_by_library()

    def is_open(self, ledger: Ledger) -> bool:
        is_read = self._has_user(ledger, pins.READS) or host.is_held(f"reading {self.folder}", self.table)
        return is_read or self.is_written_by_library()

    def is_shared(self, ledger: Ledger, descriptor: int) -> bool:
        has_duplicate = len(descriptors.own_on(self.local(ledger))) > 1
        return has_duplicate or pins.has_other_user(self.local(ledger), descriptor) or self.is_written_by_library()

    def _has_user(self, ledger: Ledger, ability: int) -> bool:
        return pins.has_user(self.local(ledger), ability, ledger.checksum is not None)

    def open(self, ledger: Ledger, flags: int) -> int:
        if flags & os.O_ACCMODE and (flags & os.O_TRUNC or not flags & os.O_APPEND):
            self.start_changing(ledger, STREAM)
        descriptor = system.open(self.local(ledger), flags & ~(os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW))
        try:
            pins.pin(descriptor, flags)
            streams.forget(descriptor)
            return descriptor
        except BaseException:
            system.close(descriptor)
            raise

    def library_pin(self, pin: host.HostLock) -> None:
        """For a library that writes the copy by name, with descriptors that we never see."""
        pin.acquire(f"writing {self.folder}", shared=True)

    # Transitions

    def add_writer(self, ledger: Ledger) -> None:
        if liveness.own_token(self.table) not in ledger.writers:
            # Whoever died before now left nothing half done, or the copy would be out of use.
            alive = ledger.writers if ledger.access == UPDATE else self.live_writers(ledger)
            ledger.writers = [*alive, liveness.own_token(self.table)]
            self.save(ledger)

    def start_changing(self, ledger: Ledger, access: str) -> None:
        order = (APPEND, STREAM, UPDATE)
        if order.index(access) > order.index(ledger.access):
            if access == UPDATE:
                self.publish(ledger)  # or a kill during the update would cost what was whole
            if ledger.access == APPEND and not self.is_dirty(ledger):
                ledger.synced = entries.backdate(self.local(ledger))
            ledger.access, ledger.writers = access, self.live_writers(ledger)
            self.save(ledger)

    def note_mapping(self, ledger: Ledger) -> None:
        if ledger.checksum is None:
            self.start_changing(ledger, STREAM)
            # If it is dirty already, the next publish takes the real one.
            size = 0 if self.is_dirty(ledger) else system.stat(self.local(ledger)).st_size
            ledger.checksum = versions.checksum(self.local(ledger), size)
            self.save(ledger)

    def mark_whole(self, ledger: Ledger) -> None:
        """A writer has flushed or closed it. From now on it is, at any moment, what a disk would hold."""
        if ledger.access == UPDATE and not ledger.state and not self.is_written_by_library():
            ledger.access = STREAM
            self.save(ledger)

    def mark_flushed(self, ledger: Ledger) -> None:
        """A library has made it whole for the moment, and publishing has to wait."""
        self.set_note(_FLUSHED, entries.backdate(self.local(ledger)))
        if runtime.can_afford_publishing():  # the next write would spoil it
            started = system.now()
            self._take_snapshot(ledger)
            runtime.count_publishing(started)

    def has_flush_waiting(self) -> bool:
        return system.access(join(self.folder, _FLUSHED), os.F_OK)

    def publish(self, ledger: Ledger, source: str | None = None) -> None:
        """Bring the mount up to date from the copy, or from another whole version of it."""
        if source or self.is_dirty(ledger):
            local = source or self.local(ledger)
            try:
                merging.publish(self, ledger, local, self.is_open(ledger))
            except OSError as error:
                if isinstance(error, transfer.Shrank) and error.filename == local:  # writers do not wait for the lock
                    return self.publish(ledger, source)
                if error.errno and not isinstance(error, merging.Conflict):
                    self._keep(self.read() or ledger, error)
                raise
        if self.has_flush_waiting():
            self.set_note(_SNAPSHOT, None)
            self.set_note(_FLUSHED, None)

    def publish_flushed(self, ledger: Ledger) -> None:
        """Publish the flush that was put off, whatever the library has written since."""
        if ledger.target and self.has_flush_waiting():
            self._take_snapshot(ledger)
            if system.access(join(self.folder, _SNAPSHOT), os.F_OK):
                self.publish(ledger, join(self.folder, _SNAPSHOT))

    def retire(self, ledger: Ledger) -> bool:
        """Drop a copy that nobody has open and that has nothing more to give. Return whether it is out of use."""
        with self.retiring():
            if ledger.state:
                return True
            if self.is_open(ledger):
                self._relax(ledger)
                return False
            state = self.state(ledger)
            if state == CLEAN:
                self.remove(ledger)
            elif state == TORN:
                self.publish_flushed(ledger)
                self.set_aside(ledger, TORN)
                report.warn(f"a writer of {ledger.target} died; its unfinished copy is {self.local(ledger)}")
            return state != WHOLE

    def retiring(self) -> ContextManager[object]:
        """Keeps a signal handler from opening a copy that has just been found unused."""
        return host.exclusive(f"retiring {self.folder} in {runtime.process.id}", self.table)

    def retarget(self, ledger: Ledger, target: str | None) -> None:
        """The file has a new name, or none."""
        was_shared = entries.indexed_folder(str(ledger.target)) == self.folder
        self.unindex(ledger)
        ledger.target = target and str(target)
        self.save(ledger)
        if not self.retire(ledger) and target:
            self.index(target) if was_shared else self.unshare(target)

    def restore(self, ledger: Ledger, descriptor: int) -> None:
        """Put back what a cleaner has removed. The keeper may have sent rows since `ledger` was read."""
        self.make_folders()
        with ignoring(errno.EEXIST):
            system.symlink(f"/proc/{system.readlink('/proc/self')}/fd/{descriptor}", self.local(ledger))
        if ledger.access == APPEND and ledger.base and not ledger.appending:
            ledger.appending, ledger.synced = (
                [ledger.base.size, system.fstat(descriptor).st_size],
                ledger.synced or [0, 0],
            )
        ledger.writers = [liveness.own_token(self.table)]
        self.save(ledger)

    def set_aside(self, ledger: Ledger, state: str) -> None:
        """Take the entry out of use and keep its data."""
        self.unindex(ledger)
        ledger.state = state
        with ignoring():  # on a full disk the old ledger still leads to the data
            self.save(ledger)
            for path, _ in hidden.visible_below(self.data, follow=False) if state == KEPT else ():
                descriptor = system.open(path, os.O_RDONLY)
                attempt(system.fsync, descriptor)
                system.close(descriptor)

    def _keep(self, ledger: Ledger, error: OSError) -> None:
        """A log, or a file that is still being written, stays in use and is tried again."""
        ledger.published_at, ledger.publish_seconds = system.now(), ledger.publish_seconds or 0.001
        attempt(self.save, ledger)
        if ledger.access != APPEND and not self.is_written(ledger):
            self.set_aside(ledger, KEPT)
        error.filename = error.filename or ledger.target
        where = f"{ledger.target} was not published; its data is kept in {self.local(ledger)}"
        report.explained(error, f"{where}, and `{report.command('recover')}` publishes it")

    def _relax(self, ledger: Ledger) -> None:
        """Once the mount has an update, a log that is still open goes back to being only appended to."""
        if ledger.access != APPEND and ledger.checksum is None and ledger.name != entries.REPLICA and ledger.synced:
            is_updated = self._has_user(ledger, pins.UPDATES) or self.is_written_by_library()
            if not is_updated and not self.is_dirty(ledger):
                ledger.access = APPEND
                self.save(ledger)

    def _take_snapshot(self, ledger: Ledger) -> None:
        """Duplicate the copy, unless it has been written since the flush."""
        live, snapshot, stamp = self.local(ledger), join(self.folder, _SNAPSHOT), self.note(_FLUSHED)
        # With room to spare, or the writer could be the one to run out.
        if entries.stamp(live) == stamp != attempt(entries.stamp, snapshot) and 2 * stamp[0] < scratch.free_bytes():
            try:
                with ignoring(errno.ENOSPC, errno.EDQUOT, errno.EIO):
                    entries.fetch({f"{snapshot}.new": transfer.Piece(live, 0, stamp[0])}, str(ledger.target))
                    if entries.backdate(f"{snapshot}.new", stamp[1]) == entries.stamp(live):
                        system.rename(f"{snapshot}.new", snapshot)
            finally:
                attempt(system.unlink, f"{snapshot}.new")

"""One process's local copy of a database.

Unlike other copies it is never shared: fsshim opens and closes it, which ends the process's POSIX locks on it.
SQLite keeps the connections of one process apart without them.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
from typing import Iterator

from ... import locks
from ...base import report, runtime, system
from ...base.errors import attempt, ignoring, is_failed_call, to_the_end
from ...base.pathnames import join
from ...copies import entries, keeper, sweeping
from ...copies.copy import Copy
from ...copies.ledger import REPLICA, UPDATE, Ledger
from ...copies.state import Content, Kind, Users
from ...files import streams
from ...filesystem import host, mounts, scratch, versions
from ...publish import records, recovery, transfer
from ...publish import uploads as publishing
from . import dbfile

_UNGUARDED_TRIES = 3


class Replica:
    def __init__(self, target: str) -> None:
        sweeping.sweep_once()
        sweeping.make_room((versions.version_of(target) or (0,))[0])
        self._copy = Copy(entries.new_folder())
        self.path = join(self._copy.data, REPLICA)
        # As on the mount. It counts commits, so it shows a change that a coarse clock hides.
        self._header = b""
        # False while the mount has everything, but the main file lags: a reader keeps part of it in the WAL.
        self._is_level = True
        self._wal_stamp: list[int] = []
        self._pin = host.HostLock(self._copy.table)
        try:
            with self._copy.locked():
                ledger = self._copy.create(target, UPDATE, permissions=0o644, name=REPLICA)
                self._copy.library_pin(self._pin)
                while not self._fetch(ledger, self.path):
                    with recovery.publish_lock(target):
                        if not versions.version_of(target):
                            publishing.require_overwrite(target)
                            system.close(system.open(target, os.O_WRONLY | os.O_CREAT, ledger.permissions))
                self._header = dbfile.header(self.path)
                with contextlib.suppress(sqlite3.DatabaseError):  # the program's first statement will say it
                    dbfile.make_whole(self.path)
                self._mark_level(ledger)
                self._copy.unshare(target)
        except BaseException:
            self._pin.close()
            self._copy.remove()
            raise

    @property
    def target(self) -> str | None:
        """It follows a rename, and is None once the file has been deleted."""
        ledger = self._copy.read()
        return ledger.target if ledger else None

    def refresh(self, thorough: bool = False) -> bool:
        """Take in what others have published. False means that a reader here still needs the old version."""
        with self._locked() as ledger:
            if not ledger.target or self._is_current(ledger, thorough):
                return True
            if not dbfile.can_begin(self.path, "EXCLUSIVE") or (self._is_level and not dbfile.make_whole(self.path)):
                return False
            if self._is_level and self._copy.is_dirty(ledger):
                return True  # publishing will keep both versions
            return self._replace_contents(ledger)

    def start_writing(self) -> bool:
        """Like refresh, for the holder of the lock."""
        if not self.refresh(thorough=True):
            return False
        with self._locked() as ledger:
            if ledger.target:
                # Asked in any case, since it raises for a file that is no database.
                if dbfile.make_whole(self.path) and not self._is_level:
                    self._mark_level(ledger)
                self._is_level = True
                if not self._absorb_journals(ledger):
                    return False
                self._wal_has_changed()
                keeper.register(self._copy, ledger)
                self._copy.index(ledger.target)  # so that `open` and `stat` see commits at once
        return True

    def note_commit(self) -> None:
        """Clean-up looks at the main file alone, and must not take one with commits in its WAL for unchanged."""
        if self._wal_has_changed():
            system.utime(self.path)

    def stop_writing(self) -> None:
        """Everything has been published."""
        with self._copy.locked() as ledger:
            if ledger and ledger.target:
                self._copy.unshare(ledger.target)
                self._is_level = not self._copy.is_dirty(ledger)

    def is_busy(self) -> bool:
        """Whether any connection is in the middle of a write."""
        return not dbfile.can_begin(self.path, "IMMEDIATE")

    def has_news(self) -> bool:
        ledger = self._copy.read()
        with contextlib.suppress(sqlite3.DatabaseError, FileNotFoundError):
            return bool(ledger and self._is_level and dbfile.make_whole(self.path) and self._copy.is_dirty(ledger))
        return False

    def publish(self) -> bool:
        """Publish every commit, unless a transaction has begun to overwrite them."""
        with self._locked() as ledger, dbfile.held_still(self.path) as is_still:
            if not ledger.target or not self._is_level:
                return True
            if is_still and dbfile.make_whole(self.path):
                self._send(self.path, ledger)
            elif is_still:  # a reader keeps commits in the WAL
                snapshot = join(self._copy.folder, "backup")
                try:
                    is_still = dbfile.back_up(self.path, snapshot)
                    if is_still:
                        self._send(snapshot, ledger)
                finally:
                    dbfile.remove(snapshot)
            return is_still

    def close(self, keep: bool) -> None:
        with ignoring(errno.ENOENT), self._copy.locked() as ledger:
            if ledger and keep and ledger.target:
                self._copy.set_aside(ledger, Content.KEPT if dbfile.make_whole(self.path) else Content.TORN)
            elif ledger:
                self._copy.remove(ledger)
        self._pin.close()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Ledger]:
        if system.access(self.path, os.F_OK):
            with self._copy.locked() as ledger:
                if ledger:
                    yield ledger
                    return
        raise report.error(errno.ENOENT, "scratch was cleaned, and this connection's copy with it", self.path)

    def _wal_has_changed(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            if entries.stamp(f"{self.path}-wal") != self._wal_stamp:
                self._wal_stamp = entries.backdate(f"{self.path}-wal")
                return self._wal_stamp[0] > 0
        return False

    def _send(self, source: str, ledger: Ledger) -> None:
        if entries.stamp(source) != ledger.synced:
            try:
                self._copy.publish(ledger, source)
            finally:
                if entries.stamp(source) == ledger.synced:  # after a conflict too
                    self._header = dbfile.header(source)

    def _is_current(self, ledger: Ledger, thorough: bool) -> bool:
        if thorough:
            streams.await_close(str(ledger.target))
        is_current = attempt(self._copy.is_current, ledger, thorough)  # it may be being replaced
        return bool(is_current) and (not thorough or attempt(dbfile.header, str(ledger.target)) == self._header)

    def _fetch(self, ledger: Ledger, path: str) -> bool:
        """Return whether there is a database. A reader makes no claim, unless writers keep spoiling its copy."""
        target = str(ledger.target)
        for _ in range(_UNGUARDED_TRIES):
            recovery.settle(target, fresh=True)
            with ignoring(errno.ENOENT, errno.EIO, errno.ESTALE):
                self._copy_from_mount(ledger, path)
                mounts.refresh(target)
                now, base = versions.version_of(target), ledger.base
                if now and base and now[:2] == base[:2] and dbfile.header(target) == dbfile.header(path):
                    if not records.touching(target, fresh=True):
                        return True
            if not versions.version_of(target) and not records.may_be_hiding(target):
                return False
        with recovery.publish_lock(target):
            if not versions.version_of(target):
                return False
            self._copy_from_mount(ledger, path)
        return True

    def _copy_from_mount(self, ledger: Ledger, path: str) -> None:
        """A journal that a killed program left on the mount is part of the database, so it comes along."""
        target = str(ledger.target)
        dbfile.remove(path)
        streams.await_close(target)
        found = system.stat(target)
        journals = {path + suffix: transfer.whole(target + suffix) for suffix in dbfile.journals_of(target)}
        entries.fetch({path: transfer.Piece(target, 0, found.st_size), **journals}, target)
        ledger.note_base(versions.with_checksum(versions.Version(found.st_size, found.st_mtime_ns), path))

    def _replace_contents(self, ledger: Ledger) -> bool:
        """Through SQLite, so that every connection drops what it has cached."""
        incoming = join(self._copy.data, "incoming")

        def replace() -> bool:
            if not dbfile.back_up(incoming, self.path):
                return False
            self._header, self._is_level = header, dbfile.make_whole(self.path)
            self._mark_level(ledger)
            return True

        try:
            if not self._fetch(ledger, incoming):
                return True
            header = dbfile.header(incoming)
            return to_the_end(replace)  # or what came from the mount would look like a change of our own
        finally:
            dbfile.remove(incoming)

    def _mark_level(self, ledger: Ledger) -> None:
        ledger.note_synced(entries.backdate(self.path))
        self._copy.save(ledger)

    def _absorb_journals(self, ledger: Ledger) -> bool:
        """First publish what replaying them gives, to which replaying them again does no harm. Then they can go."""
        target = str(ledger.target)
        if dbfile.journals_of(target):
            if not dbfile.make_whole(self.path):
                return False
            ledger.note_synced(None)
            self._send(self.path, ledger)
            dbfile.remove(target, journals_only=True)
        return True


def publish_orphans(target: str, is_locked: bool = False, root: str | None = None) -> None:
    """Publish the commits of processes that were killed on this host. A live writer will do so itself."""
    copies = map(Copy, entries.all_folders(root or scratch.root()))
    orphans = [copy for copy in copies if _is_orphan(copy, copy.read(), target)]
    if orphans:
        lock = locks.Lock(target, locks.FCNTL)
        try:
            # The keeper, the parent and the next reader may all have come for them at once.
            if is_locked or lock.acquire(seconds=runtime.PATIENCE_SECONDS):
                for copy in orphans:
                    _publish_orphan(copy, target)
        finally:
            lock.release()


def recover(copy: Copy, ledger: Ledger, dry_run: bool) -> recovery.Outcome | None:
    """None leaves it to be treated as any other copy."""
    target = str(ledger.target)
    if ledger.set_aside_as is Content.TORN:
        ledger.take_back()
    try:
        if not _is_orphan(copy, ledger, target) or not ledger.synced or not copy.is_dirty(ledger):
            return None
        if not dry_run:
            publish_orphans(target, root=copy.root)
    except OSError as error:
        if not is_failed_call(error):
            raise
        return recovery.Outcome(recovery.FAILED, target, str(error)) if copy.read() else None
    is_done = dry_run or not copy.read()
    return recovery.Outcome(recovery.FINISHED, target, f"published from {copy.local(ledger)}") if is_done else None


def _publish_orphan(copy: Copy, target: str) -> None:
    with copy.locked() as ledger:
        if not ledger or not _is_orphan(copy, ledger, target):
            return
        path = copy.local(ledger)
        ledger.take_back()
        if ledger.synced and copy.is_dirty(ledger):
            recovery.settle(target)
            if not copy.is_current(ledger, thorough=True) or not dbfile.is_intact(path):
                ledger.rename(f"{REPLICA}-left")
                for suffix in ("", *dbfile.journals_of(path)):
                    system.rename(path + suffix, copy.local(ledger) + suffix)
                copy.set_aside(ledger, Content.TORN)
                report.warn(f"a writer of {target} died; its last commits may be only in {copy.local(ledger)}")
                return
            copy.publish(ledger)
        copy.remove(ledger)


def _is_orphan(copy: Copy, ledger: Ledger | None, target: str) -> bool:
    if not ledger or (ledger.kind, ledger.target, ledger.boot) != (Kind.DATABASE, target, host.boot()):
        return False
    return ledger.is_mounted() and ledger.set_aside_as is not Content.KEPT and copy.users(ledger) is Users.NONE

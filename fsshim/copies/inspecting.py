"""Reading a copy's status from its ledger, its files and the kernel's locks. It changes nothing."""

from __future__ import annotations

import stat

from ..base import system
from ..base.errors import attempt
from ..filesystem import descriptors, hidden, host, versions
from . import entries, flushes, pins, standby
from .entries import Entry
from .ledger import APPEND, UPDATE, Ledger
from .state import Content, CopyStatus, Failure, Users

# Notes: the last failure to publish, and that somebody else has deleted the file.
FAILURE, DELETED = "failure", "deleted"


class Inspector(Entry):
    def status(self, ledger: Ledger) -> CopyStatus:
        users, has_live_writer = self.users(ledger), bool(self.live_writers(ledger))
        found = None if ledger.is_tree else attempt(system.stat, self.local(ledger))
        if ledger.is_tree:
            content = self._content_of_tree(ledger, users)
        elif found:
            content = self._content_of_file(ledger, users)
        else:  # a cleaner has taken it, and its writer may yet put it back
            content = Content.CHANGING if has_live_writer and not ledger.state else Content.CLEAN
        return CopyStatus(
            kind=ledger.kind,
            content=content,
            users=users,
            has_live_writer=has_live_writer,
            is_set_aside=bool(ledger.state),
            is_mapped=ledger.is_mapped,
            has_flush_waiting=flushes.is_waiting(self),
            failure=self.failure(),
            size=found.st_size if found else 0,
            publish_seconds=ledger.publish_seconds or None,
            standby_seconds=standby.seconds_taken(self) or 0.0,
            seconds_waited=system.now() - ledger.published_at,
        )

    def _content_of_file(self, ledger: Ledger, users: Users) -> Content:
        if ledger.set_aside_as:
            return ledger.set_aside_as
        # Only reading all of it shows whether a mapping has changed, so that is left to the publish.
        may_have_changed = ledger.is_mapped and users >= Users.WRITERS and ledger.target
        if not may_have_changed and not self.is_dirty(ledger):
            return Content.CLEAN
        if users is Users.LIBRARY or (ledger.access == UPDATE and self._has_user(ledger, pins.UPDATES)):
            return Content.CHANGING
        if ledger.access != UPDATE or flushes.is_latest(self, ledger):
            return Content.WHOLE
        is_closed_from_c = self.live_writers(ledger) == ledger.writers and ledger.boot == host.boot()
        return Content.WHOLE if is_closed_from_c else Content.TORN

    def _content_of_tree(self, ledger: Ledger, users: Users) -> Content:
        if users is Users.LIBRARY:
            return Content.CHANGING
        if all(stat.S_ISDIR(found.st_mode) for _, found in hidden.visible_below(self.data, follow=False)):
            return Content.CLEAN
        return ledger.set_aside_as or (Content.WHOLE if ledger.order and ledger.boot == host.boot() else Content.TORN)

    def is_dirty(self, ledger: Ledger) -> bool:
        if ledger.target is None or ledger.state:
            return False
        size, mtime_ns = entries.stamp(self.local(ledger))
        if ledger.synced is None or size != ledger.synced[0]:
            return True
        if ledger.access == APPEND:
            return False
        if mtime_ns != ledger.synced[1]:
            return True
        return ledger.is_mapped and versions.checksum(self.local(ledger), size) != ledger.checksum

    def failure(self) -> Failure | None:
        note = attempt(self.note, FAILURE)
        return Failure(*note) if note else None

    def why_torn(self, ledger: Ledger) -> str:
        cause = "another program has deleted or moved it" if self.note(DELETED) else "its writer did not finish it"
        return f"{cause}; what it wrote is in {self.local(ledger)}"

    def was_deleted(self) -> bool:
        return bool(self.note(DELETED))

    # Who uses it

    def users(self, ledger: Ledger) -> Users:
        if ledger.is_tree:
            return Users.LIBRARY if self.live_writers(ledger) and not ledger.state else Users.NONE
        if self._is_written_by_library():
            return Users.LIBRARY
        if self._has_user(ledger, pins.APPENDS):
            return Users.WRITERS
        # The first release's readers show themselves by a lock, and it may share the scratch folder.
        is_read = self._has_user(ledger, pins.READS) or host.is_held(f"reading {self.folder}", self.table)
        return Users.READERS if is_read else Users.NONE

    def _is_written_by_library(self) -> bool:
        return host.is_held(f"writing {self.folder}", self.table)

    def is_shared(self, ledger: Ledger, descriptor: int) -> bool:
        has_duplicate = len(descriptors.own_on(self.local(ledger))) > 1
        return has_duplicate or pins.has_other_user(self.local(ledger), descriptor) or self._is_written_by_library()

    def _has_user(self, ledger: Ledger, ability: int) -> bool:
        return pins.has_user(self.local(ledger), ability, ledger.is_mapped)

"""Moving this process's descriptors and mappings from a file on a mount onto its copy."""

from __future__ import annotations

import _thread
import errno
import fcntl
import os
import posix
import threading
import time

from .. import runtime
from ..filesystem import descriptors, versions
from ..publishing import transfer
from . import entries, pending, streams
from .copies import Copy
from .entries import Record

_FINISHING_SECONDS = 10.0

# Which thread opened each descriptor that reads a mount.
reading_threads: dict[int, int] = {}


def writers(copy: Copy, record: Record) -> bool:
    """Return whether there were any, in which case the copy has been filled.

    Some mounts show a file only once its writers have closed it, so they move first and the fetch follows.
    """
    target = str(record.target)
    with streams.held_still(target) as found:
        if not found:
            return False
        states = {
            writer: (fcntl.fcntl(writer, fcntl.F_GETFL) & os.O_APPEND, posix.lseek(writer, 0, os.SEEK_CUR))
            for writer in found
        }
        size = max(map(streams.written_size, found))
        entries.require_room(size, target)
        posix.truncate(copy.local(record), size)
        # Descriptors in the same state are taken for duplicates, which share one position.
        for appends, position in set(states.values()):
            alike = [writer for writer in found if states[writer] == (appends, position)]
            _redirect(copy, record, alike, os.O_RDWR | appends, position)
        try:
            _fetch_when_finished(copy, record, size)
            _mappings(copy, record)
        except BaseException:
            descriptors.disable(found)  # so that their writes raise, and do not vanish with the copy
            raise
        for writer in found:
            pending.when_closed(writer, copy)
    return True


def readers(copy: Copy, record: Record) -> None:
    """Another thread's are left with the old bytes: it could close one, and reuse its number, at any moment."""
    is_alone = threading.active_count() == 1
    for reader in descriptors.own_on_file(str(record.target), writers=False):
        if is_alone or reading_threads.get(reader) == _thread.get_ident():
            _redirect(copy, record, [reader], os.O_RDONLY, posix.lseek(reader, 0, os.SEEK_CUR))


def _mappings(copy: Copy, record: Record) -> None:
    mappings = descriptors.writable_mappings(str(record.target))
    if mappings:
        with transfer.closing(copy.open(record, os.O_RDWR)) as descriptor:
            record.checksum = versions.checksum(copy.local(record), posix.fstat(descriptor).st_size)
            copy.save(record)
            for mapping in mappings:
                descriptors.remap(mapping, descriptor)


def _redirect(copy: Copy, record: Record, duplicates: list[int], flags: int, position: int) -> None:
    with transfer.closing(copy.open(record, flags)) as replacement:
        posix.lseek(replacement, position, os.SEEK_SET)
        for descriptor in duplicates:
            descriptors.redirect(descriptor, replacement)


def _fetch_when_finished(copy: Copy, record: Record, size: int) -> None:
    deadline = time.monotonic() + _FINISHING_SECONDS
    while True:
        try:
            return copy.fetch(record, size)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPERM, errno.ENOENT) or time.monotonic() > deadline:
                raise
            runtime.sleep(0.02)

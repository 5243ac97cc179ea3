"""Moving this process's descriptors and mappings from a file on a mount onto its copy."""

from __future__ import annotations

import _thread
import errno
import os

from ..base import report, runtime, system
from ..base.errors import attempt, is_failed_call, to_the_end
from ..files import streams
from ..filesystem import descriptors, mounts
from ..publish import transfer
from . import entries, merging, writing
from .copy import Copy
from .entries import STREAM, Ledger

_FINISHING_SECONDS = 10.0

# Which thread opened each descriptor that reads a mount.
reading_threads: dict[int, int] = {}


def writers(copy: Copy, ledger: Ledger) -> bool:
    """Return whether there were any, in which case the copy has been filled.

    Some mounts show a file only once its writers have closed it, so they move first and the fetch follows.
    """
    target = str(ledger.target)
    with streams.held_still(target) as found:
        if not found:
            return False
        _require_no_child_writer(target, found)
        size = max(map(streams.written_size, found))
        entries.require_room(size, target)
        system.truncate(copy.local(ledger), size)
        if not all(map(descriptors.appends, found)) and ledger.access == entries.APPEND:
            ledger.access = STREAM
        # Descriptors in the same state are taken for duplicates, which share one position.
        groups: dict[tuple[int, int], list[int]] = {}
        for writer in found:
            state = descriptors.flags_of(writer) & os.O_APPEND, system.lseek(writer, 0, os.SEEK_CUR)
            groups.setdefault(state, []).append(writer)
        sizes = [size]

        def move() -> None:
            for (appends, position), alike in groups.items():
                if any(mounts.descriptor_path(writer) == target for writer in alike):
                    sizes.append(_move_writers(copy, ledger, alike, appends, position))
            _fetch_when_finished(copy, ledger, max(sizes))
            # An appender's position falls short where the mount hid the size. It shows now.
            local, shown = copy.local(ledger), system.stat(target).st_size
            if all(appends for appends, _ in groups) and shown > max(sizes) == system.stat(local).st_size:
                sizes.append(shown)
                system.truncate(local, shown)
                _fetch_when_finished(copy, ledger, shown)
            _mappings(copy, ledger, target)
            copy.index(target)
            writing.register_with_keeper(copy, ledger)
            for writer in found:
                streams.names.pop(writer, None)

        try:
            to_the_end(move)
        except OSError as error:
            if is_failed_call(error) and not copy.read():
                descriptors.disable(found)  # so that their writes raise, and do not vanish with the copy
            raise
    return True


def appenders(copy: Copy, ledger: Ledger) -> None:
    """Having no place of their own to write at, they can join a copy that another process has made."""
    with streams.held_still(str(ledger.target)) as found:
        for appender in found:
            writing.register_with_keeper(copy, ledger)
            _redirect(copy, ledger, [appender], os.O_RDWR | os.O_APPEND, system.lseek(appender, 0, os.SEEK_CUR))
            streams.names.pop(appender, None)


def readers(copy: Copy, ledger: Ledger) -> None:
    """Another thread's are left with the old bytes: it could close one, and reuse its number, at any moment."""
    is_alone = _thread._count() <= runtime.process.ticking.locked()
    for reader in descriptors.own_on_file(str(ledger.target), writers=False):
        if is_alone or reading_threads.get(reader) == system.thread_id():
            _redirect(copy, ledger, [reader], os.O_RDONLY, system.lseek(reader, 0, os.SEEK_CUR))


def _require_no_child_writer(target: str, found: list[int]) -> None:
    """A program that was given the descriptor would go on writing to the mount, and publishing would undo that."""
    if runtime.process.children_started:
        for process, _, _, flags in descriptors.users(target):
            if flags & os.O_ACCMODE and not flags & (os.O_CLOEXEC | os.O_APPEND) and not any(n < 3 for n in found):
                if process != system.readlink("/proc/self"):
                    raise report.error(
                        errno.EBUSY, f"it needs a local copy, and process {process} is writing it", target
                    )


def _move_writers(copy: Copy, ledger: Ledger, alike: list[int], appends: int, position: int) -> int:
    """Return where they stopped. Another thread may have had one write on its way."""
    old = system.dup(alike[0])
    try:
        descriptors.set_left(old, True)
        _redirect(copy, ledger, alike, os.O_RDWR | appends, position)
        stopped_at = system.lseek(old, 0, os.SEEK_CUR)
    finally:
        attempt(system.close, old)
    if stopped_at == position:
        return 0
    system.ftruncate(alike[0], max(stopped_at, system.fstat(alike[0]).st_size))
    return system.lseek(alike[0], stopped_at, os.SEEK_SET)


def _mappings(copy: Copy, ledger: Ledger, target: str) -> None:
    mappings = descriptors.writable_mappings(target)
    if mappings:
        with transfer.closing(copy.open(ledger, os.O_RDWR)) as descriptor:
            copy.note_mapping(ledger)
            for mapping in mappings:
                descriptors.remap(mapping, descriptor)


def _redirect(copy: Copy, ledger: Ledger, duplicates: list[int], flags: int, position: int) -> None:
    with transfer.closing(copy.open(ledger, flags)) as replacement:
        system.lseek(replacement, position, os.SEEK_SET)
        for descriptor in duplicates:
            descriptors.redirect(descriptor, replacement)


def _fetch_when_finished(copy: Copy, ledger: Ledger, size: int) -> None:
    deadline = system.now() + _FINISHING_SECONDS
    while True:
        try:
            return merging.fetch(copy, ledger, copy.local(ledger), size)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPERM, errno.ENOENT) or system.now() > deadline:
                raise
        system.sleep(0.02)
        mounts.refresh(str(ledger.target))

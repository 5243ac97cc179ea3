"""Moving bytes between a copy and its file on the mount, without overwriting what others wrote there."""

from __future__ import annotations

import errno
import stat

from .. import locks
from ..base import report, system
from ..base.errors import attempt, is_failed_call
from ..base.progress import Progress
from ..filesystem import probe, versions
from ..filesystem.versions import Version
from ..publish import recovery, transfer, uploads
from ..publish.transfer import Piece
from . import entries
from .entries import APPEND, Entry, Ledger


class Conflict(OSError):
    """The file on the mount changed, so the copy was published beside it."""


def conflict_error(target: str, kept_as: str) -> Conflict:
    text = f"it changed while this process had it open, and stays as it is; this process's version is {kept_as}"
    return Conflict(*report.error(errno.ESTALE, text).args, target)


def is_current(ledger: Ledger, thorough: bool = False) -> bool:
    return not ledger.diverged and versions.matches(str(ledger.target), ledger.base, thorough)


def fetch(entry: Entry, ledger: Ledger, local: str, size: int | None = None) -> None:
    """Fill the copy from the mount. With `size`, only that much, as others are already writing beyond it."""
    target = str(ledger.target)
    found = system.stat(target)
    wanted = found.st_size if size is None else size
    entries.fetch({local: Piece(target, 0, wanted)}, target)
    if size is None:
        system.truncate(local, wanted)
    system.chmod(local, stat.S_IMODE(found.st_mode) | 0o600)
    ledger.base = versions.with_checksum(Version(wanted, found.st_mtime_ns), local)
    ledger.synced = [wanted, entries.backdate(local, found.st_mtime_ns)[1]]
    ledger.diverged = False
    if ledger.checksum is not None:
        ledger.checksum = versions.checksum(local, wanted)
    entry.save(ledger)


def publish(entry: Entry, ledger: Ledger, local: str, stays_open: bool) -> None:
    started, target = system.now(), str(ledger.target)
    ledger.require_mounted()
    versions.await_empty(target, ledger.base)
    with recovery.publish_lock(target):
        was_cut = system.stat(local).st_size < (ledger.synced or [0])[0]
        if ledger.access == APPEND and not was_cut and _has_only_grown(ledger, local, target):
            _add_rows(entry, ledger, local, target)
        else:
            _replace(entry, ledger, local, target, stays_open)
        ledger.published_at, ledger.publish_seconds = system.now(), system.now() - started
        ledger.expendable, ledger.appending, ledger.bases = False, None, {}
        entry.save(ledger)
    if ledger.target != target:
        raise conflict_error(target, str(ledger.target))


def _replace(entry: Entry, ledger: Ledger, local: str, target: str, stays_open: bool) -> None:
    stamp = entries.backdate(local)
    size = stamp[0]
    # A large file's checksum is worth its time only if the copy will be compared with the mount again.
    is_summed = ledger.checksum is not None or stays_open or size <= versions.CHECKSUM_LIMIT
    sent = Version(size, None, versions.checksum(local, size) if is_summed else None)
    now = versions.version_of(target)
    upload = uploads.Upload([Piece(local, 0, size)], target, ledger.permissions, ledger.expendable)
    # A publish that was interrupted may have left its own version there.
    is_ours = now is None or is_current(ledger, thorough=True) or _is_interrupted_upload(ledger, target)
    # HDF5 rewrites the header of a file that it may write, even if all that the caller does is read.
    may_be_same = now is not None and now.size == size and not (is_ours and ledger.expendable)
    if may_be_same and versions.same_bytes(local, target, size):
        pass
    elif is_ours:
        ledger.bases = {ledger.name: sent}
        entry.save(ledger)
        try:
            uploads.publish([upload])
        except OSError as error:
            if is_failed_call(error) and sent.checksum is None:
                ledger.bases = {}
                entry.save(ledger)
            raise
    else:
        conflict = recovery.aside(target, "conflict")
        with recovery.publish_lock(conflict):
            uploads.publish([upload._replace(target=conflict)])
        entry.unindex(ledger)
        ledger.target = conflict
    base = versions.once_finished(str(ledger.target), size)._replace(checksum=sent.checksum)
    # If it was written to meanwhile, which a mapping does not show, only the mount knows what was sent.
    if entries.stamp(local) != stamp or (ledger.checksum is not None and stays_open):
        if size <= versions.CHECKSUM_LIMIT:
            base = base._replace(checksum=attempt(versions.checksum, str(ledger.target), size))
        elif entries.stamp(local) != stamp or versions.checksum(local, size) != sent.checksum:
            base = base._replace(checksum=None)
    ledger.base, ledger.synced, ledger.diverged = base, stamp, False
    if ledger.checksum is not None:
        ledger.checksum = -1 if base.checksum is None else base.checksum


def _is_interrupted_upload(ledger: Ledger, target: str) -> bool:
    return any(
        version and version.checksum is not None and versions.matches(target, version)
        for version in ledger.bases.values()
    )


def _has_only_grown(ledger: Ledger, local: str, target: str) -> bool:
    """Whether the log on the mount is gone, or is what it was with rows added. Otherwise it is another file now."""
    now, base = versions.version_of(target), ledger.base
    if not now or not now.size or not base or not base.size or is_current(ledger, thorough=True):
        return True
    if now.size < base.size or (now.size == base.size and not ledger.diverged):
        return False
    if base.checksum is not None:
        return versions.checksum(target, base.size) == base.checksum
    return ledger.diverged or versions.same_bytes(target, local, base.size)


def _add_rows(entry: Entry, ledger: Ledger, local: str, target: str) -> None:
    """Add what was appended here to whatever the mount holds now, so that other writers' rows survive."""
    end = system.stat(local).st_size
    now = versions.version_of(target)
    size = now.size if now else 0
    arrived = _already_added(ledger, local, target, size)
    start = (ledger.synced or [0])[0] + arrived
    is_level = not ledger.diverged and size == start == (ledger.base.size if ledger.base else 0) + arrived
    ledger.synced, ledger.appending, ledger.diverged = [start, 0], [size, end], not is_level
    if arrived:
        ledger.base = versions.with_checksum(Version(size, now and now.mtime_ns), local if is_level else target)
    entry.save(ledger)
    rows = Piece(local, start, end)
    if start >= end:
        pass
    elif now and not probe.missing(target, "append"):
        locks.confirm([target])
        with Progress(f"appending to {target}", end - start) as progress:
            transfer.send([rows], target, ledger.permissions, progress, append=True)
    else:
        pieces = [Piece(local, 0, end)] if is_level else [Piece(target, 0, size), rows] if size else [rows]
        uploads.publish([uploads.Upload(pieces, target, ledger.permissions)])
    base = versions.once_finished(target, size + max(end - start, 0))
    if is_level or base.size <= versions.CHECKSUM_LIMIT:
        base = versions.with_checksum(base, local if is_level else target)
    ledger.base, ledger.synced = base, [end, 0]


def _already_added(ledger: Ledger, local: str, target: str, size: int) -> int:
    """How much of an interrupted append did arrive."""
    if not ledger.appending or not ledger.synced:
        return 0
    before, end = ledger.appending
    count = min(size - before, end - ledger.synced[0])
    return count if count > 0 and versions.same_bytes(target, local, count, (before, ledger.synced[0])) else 0

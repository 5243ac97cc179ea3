"""The one way that local files reach a mount."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Callable, Iterator, NamedTuple

from .. import locks
from ..base import report, system
from ..base.errors import attempt
from ..base.pathnames import dirname, join
from ..base.progress import Progress
from ..filesystem import hidden, host, mounts, probe, versions
from ..filesystem.versions import Version
from . import activity, records, steps, transfer
from .records import FILE, WRITE, Step
from .transfer import Piece


class Upload(NamedTuple):
    pieces: list[Piece]
    target: str
    # For a new file. An existing one keeps its own.
    permissions: int = 0o666
    # An open that truncates has given up the old contents.
    expendable: bool = False


def publish(uploads: list[Upload], locked_as: str | None = None) -> None:
    """Make the targets appear in order. The caller holds the publish lock on `locked_as`, by default the last one.

    Old versions are touched only once all the new ones are whole on the mount, as spares.
    """
    locked = [locked_as or uploads[-1].target]
    old = [versions.version_of(upload.target) for upload in uploads]
    for upload, version in zip(uploads, old):
        if version:
            require_overwrite(upload.target)
    at_stake = any(version and version.size and not upload.expendable for upload, version in zip(uploads, old))
    total = sum(transfer.length(upload.pieces) for upload in uploads)
    with Progress(f"publishing {locked[0]}", total) as progress:
        if at_stake or not probe.missing(locked[0], "rename"):
            with _spares(uploads, old, locked, progress) as (moves, keep_spares):
                steps.move(moves, locked, if_half_done=keep_spares)
        else:
            _directly(uploads, old, locked, progress)


def can_overwrite(target: str) -> bool:
    ways = ("overwrite", "unlink", "replace")
    return any(probe.known(target, way) for way in ways) or len(probe.missing(target, *ways)) < len(ways)


def require_overwrite(target: str) -> None:
    if not can_overwrite(target):
        reason = f"{mounts.label(target)} can neither overwrite nor delete; write to a new name"
        raise report.error(errno.EPERM, reason, target)


def _directly(uploads: list[Upload], old: list[Version | None], locked: list[str], progress: Progress) -> None:
    """With no rename, a spare would double the traffic, and here there is nothing for it to protect."""
    notes = [Step(WRITE, None, upload.target, _outline(upload), version) for upload, version in zip(uploads, old)]
    locks.confirm(locked)
    with contextlib.nullcontext() if probe.missing(locked[0], "unlink") else steps.recorded(notes, locked):
        for upload in uploads:
            transfer.send(upload.pieces, upload.target, upload.permissions, progress)


def _outline(upload: Upload) -> Version:
    first = upload.pieces[0]
    head = versions.checksum(first.path, min(records.HEAD_BYTES, first.end)) if first.start == 0 else None
    return Version(transfer.length(upload.pieces), None, head)


def behind_a_spare(upload: Upload, write: Callable[[], None]) -> None:
    """Let the caller overwrite the target. If it dies meanwhile, recovery does so from a spare."""
    locked, old = [upload.target], [versions.version_of(upload.target)]
    with Progress(f"publishing {upload.target}", transfer.length(upload.pieces)) as progress:
        with _spares([upload], old, locked, progress) as (moves, keep_spares):
            with steps.recorded(moves, locked, keep_spares):
                write()
            hidden.discard(str(moves[0].source))


@contextlib.contextmanager
def _spares(
    uploads: list[Upload], old: list[Version | None], locked: list[str], progress: Progress
) -> Iterator[tuple[list[Step], Callable[[], None]]]:
    """Send them, and yield the steps that put them in place. A failure discards them, unless told to keep them."""
    token = hidden.name_for(locked[0])
    folder = join(dirname(locked[0]), hidden.WORK_FOLDER)
    spares = [join(folder, f"v1.{host.identity()}.{token}.{n}.part") for n in range(len(uploads))]
    with activity.noted(dirname(folder), token):
        try:
            moves = []
            for upload, version, spare in zip(uploads, old, spares):
                _send_spare(upload, spare, system.stat(upload.target) if version else None, progress)
                moves.append(Step(FILE, spare, upload.target, Version(transfer.length(upload.pieces), None), version))
            yield moves, spares.clear
        except BaseException:
            for spare in spares:
                attempt(hidden.discard, spare)
            raise
        finally:
            hidden.tidy(folder)


def _send_spare(upload: Upload, spare: str, old: os.stat_result | None, progress: Progress) -> None:
    permissions = stat.S_IMODE(old.st_mode) if old else upload.permissions
    hidden.write(spare, lambda: transfer.send(upload.pieces, spare, permissions, progress))
    if old:
        transfer.copy_metadata(old, spare, times=False)

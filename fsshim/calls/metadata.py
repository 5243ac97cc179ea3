"""chmod, utime, extended attributes, fsync and truncate."""

from __future__ import annotations

import contextlib
import os
import posix
import stat
from typing import Any, Callable

from .. import report
from ..filesystem import descriptors, mounts, probe, versions
from ..staging import attaching, entries, pending, streams
from . import handles, opening, view


def change(capability: str, target: str, on: Callable[[str | None], None], is_touch: bool = False) -> None:
    """Set metadata. `on(path)` makes the call on a path, and `on(None)` as the caller wrote it."""
    with view.locked_copies(target) as copies:
        if capability == "utime":  # publishing would undo it, which does not matter to a log that is only touched
            view.publish_all([found for found in copies if not is_touch or found[1].access != entries.APPEND])
        current = [copy.is_current(record) for copy, record in copies]
        unless_unsupported(capability, target, lambda: on(target if copies else None))
        for (copy, record), was_current in zip(copies, current):
            with contextlib.suppress(FileNotFoundError):
                found = posix.stat(target)
                posix.chmod(copy.local(record), stat.S_IMODE(found.st_mode) | 0o600)
                if capability == "utime" and was_current and record.base and not copy.is_dirty(record):
                    record.base = record.base._replace(mtime_ns=found.st_mtime_ns)
                    record.synced = entries.backdate(copy.local(record), found.st_mtime_ns)
                    copy.save(record)


def fsync(descriptor: int, target: str | None, native: Callable[[], None]) -> None:
    copy = opening.copy_behind(descriptor)
    if copy:
        return pending.sync(copy)
    if target is None:
        return native()
    is_folder = stat.S_ISDIR(posix.fstat(descriptor).st_mode)
    unless_unsupported("directory-fsync" if is_folder else "fsync", target, native)
    handles.after_fsync(descriptor)


def truncate(file: int | None, target: str, length: int, native: Callable[[], None]) -> None:
    """Some mounts report success and do nothing, so this does not wait for an error."""
    # After a truncate, an open handle's next write is no longer at the end.
    needed = ("truncate", "random-write") if descriptors.own_users(target) else ("truncate",)
    if file is not None:
        if not opening.copy_behind(file) and probe.missing(target, *needed):
            if streams.written_size(file) == length:
                return
            attaching.take_over(target, entries.UPDATE)
        copy = opening.copy_behind(file)
        with opening.updating(copy) if copy else contextlib.nullcontext():
            return native()
    if not probe.missing(target, *needed) and not entries.indexed_folder(target):
        return native()
    if length < 0 or not versions.version_of(target):
        return native()
    with attaching.attach(target, os.O_WRONLY | (0 if length else os.O_TRUNC), entries.UPDATE) as (copy, record):
        posix.truncate(copy.local(record), length)
    pending.closed(copy)


def unless_unsupported(capability: str, target: str, native: Callable[[], Any]) -> Any:
    try:
        if versions.version_of(target):
            probe.refuse_if_assumed_missing(target, capability)
        return native()
    except OSError as error:
        mount = mounts.mount_of(target)
        if error.errno not in probe.UNSUPPORTED or mount.read_only or not probe.missing(target, capability):
            raise
        report.fallback(mount.point, capability, f"{report.lacking([capability])}; skipping it")

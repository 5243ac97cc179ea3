"""chmod, utime, extended attributes, fsync and truncate."""

from __future__ import annotations

import errno
import os
import posix
import stat
from typing import Any, Callable

from .. import report
from ..errors import ignoring
from ..filesystem import descriptors, mounts, probe, versions
from ..staging import attaching, entries, pending, streams
from . import handles, opening


def change(capability: str, target: str, on: Callable[[str | None], None], is_touch: bool = False) -> None:
    """Set metadata. `on(path)` makes the call on a path, and `on(None)` as the caller wrote it."""
    with attaching.all_of(target, below=False) as copies:
        if capability == "utime":  # publishing would undo it, which does not matter to a log that is only touched
            attaching.publish_all([found for found in copies if not is_touch or found[1].access != entries.APPEND])
        current = [copy.is_current(ledger) for copy, ledger in copies]
        unless_unsupported(capability, target, lambda: on(target if copies else None))
        for (copy, ledger), was_current in zip(copies, current):
            with ignoring(errno.ENOENT):
                found = posix.stat(target)
                posix.chmod(copy.local(ledger), stat.S_IMODE(found.st_mode) | 0o600)
                if capability == "utime" and was_current and ledger.base and not copy.is_dirty(ledger):
                    ledger.base = ledger.base._replace(mtime_ns=found.st_mtime_ns)
                    ledger.synced = entries.backdate(copy.local(ledger), found.st_mtime_ns)
                    copy.save(ledger)


def fsync(descriptor: int, target: str | None, native: Callable[[], None]) -> None:
    copy = attaching.copy_behind(descriptor)
    if copy:
        return pending.sync(copy)
    if target is None:
        return native()
    is_folder = descriptor not in streams.names and stat.S_ISDIR(posix.fstat(descriptor).st_mode)
    handles.after_fsync(descriptor)
    unless_unsupported("directory-fsync" if is_folder else "fsync", target, native)


def truncate(file: int | None, target: str, length: int, native: Callable[[], None]) -> None:
    """Some mounts report success and do nothing, so this does not wait for an error."""
    # After a truncate, an open handle's next write is no longer at the end.
    needed = ("truncate", "random-write") if descriptors.own_users(target) else ("truncate",)
    if file is not None:
        if not attaching.copy_behind(file) and descriptors.file_used_by(file) and probe.missing(target, *needed):
            if streams.written_size(file) == length:
                return
            attaching.take_over(target)
        copy = attaching.copy_behind(file)
        if copy:
            attaching.changing(copy, entries.STREAM)
        return native()
    if length < 0 or not versions.version_of(target) or not (opening.is_busy(target) or probe.missing(target, *needed)):
        return native()
    with attaching.attach(target, os.O_WRONLY | (0 if length else os.O_TRUNC), entries.STREAM) as (copy, ledger):
        copy.start_changing(ledger, entries.STREAM)
        posix.truncate(copy.local(ledger), length)
    pending.closed(copy)


def unless_unsupported(capability: str, target: str, native: Callable[[], Any]) -> Any:
    try:
        if mounts.assumptions(target) and versions.version_of(target):
            probe.refuse_if_assumed_missing(target, capability)
        return native()
    except OSError as error:
        exact = mounts.place(target).exact() if error.errno in probe.UNSUPPORTED else None
        if not exact or exact.mount.read_only or not probe.missing(exact, capability):
            raise
        report.fallback(mounts.label(exact), capability, f"{report.lacking([capability])}; skipping it")

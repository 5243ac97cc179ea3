"""Deleting and replacing a file that may be open.

Where the mount can rename, it is set aside. Elsewhere there is only waiting: libfuse deletes an open file by renaming
it, and hears of a close only after the call has returned.
"""

from __future__ import annotations

import errno
import stat
from typing import Callable

from ..base import report, system
from ..base.errors import attempt, ignoring, is_failed_call
from ..base.pathnames import dirname
from . import deleted_open, descriptors, late_names, mounts, probe, unfinished

_CLOSING_SECONDS = 3.0
# Where there is another way, since whoever has the file open may be waiting for us.
_BRIEF_SECONDS = 0.2


def delete(path: str, native: Callable[[], None] | None = None, seconds: float = _CLOSING_SECONDS) -> None:
    """unlink, with a bounded wait for the file to be closed."""
    for waited in system.attempts(longest_pause=0.1):
        try:
            free_name(path, native)
            return late_names.keep_folder(dirname(path).partition(f"/{mounts.HIDDEN_PREFIX}")[0] or "/")
        except OSError as error:
            if not may_be_open(path, error):
                raise
            if waited > seconds:
                report.explained(error, f"{mounts.label(path)} cannot delete or replace a file that is open")
                raise


def unlink(path: str, native: Callable[[], None] | None = None) -> None:
    """The mount's own call, past the refusals that have nothing to do with open files."""
    _despite_mode(path, lambda: unfinished.retrying(native or (lambda: system.unlink(path)), path))


def rename(source: str, target: str, native: Callable[[], None] | None = None) -> None:
    """Likewise."""
    _despite_mode(
        target, lambda: unfinished.retrying(native or (lambda: system.rename(source, target)), source, target)
    )


def _despite_mode(path: str, remove: Callable[[], None]) -> None:
    """Windows, behind WSL or a shared folder, does not let go of a file that has no write bit."""
    try:
        return remove()
    except PermissionError as error:
        found = attempt(system.lstat, path) if error.errno == errno.EACCES else None
        if not found or not stat.S_ISREG(found.st_mode) or found.st_mode & stat.S_IWUSR:
            raise
        if not system.access(dirname(path), system.W_OK | system.X_OK) or not _set_mode(path, found.st_mode | 0o200):
            raise
    # The mode goes back afterwards too if the file has another name, which only a descriptor can still reach.
    held = attempt(system.open, path, system.O_PATH) if found.st_nlink > 1 else None
    try:
        remove()
    except BaseException:
        if (now := attempt(system.lstat, path)) and now.st_ino == found.st_ino:
            _set_mode(path, found.st_mode)
        raise
    finally:
        if held is not None:
            _set_mode(f"/proc/self/fd/{held}", found.st_mode)
            system.close(held)
    remark = "does not replace or delete a read-only file; making it writable first"
    report.fallback(mounts.label(path), "read-only file", remark)


def _set_mode(path: str, mode: int) -> bool:
    with ignoring():
        system.chmod(path, stat.S_IMODE(mode))
        return True
    return False


def free_name(path: str, native: Callable[[], None] | None = None) -> None:
    if f"/{mounts.HIDDEN_PREFIX}" not in path and deleted_open.must_step_aside(path, "unlink-open"):
        return deleted_open.set_aside(path)
    try:
        return unlink(path, native)
    except OSError as error:
        if not deleted_open.explains(error, path, "unlink-open"):
            raise
        try:
            deleted_open.set_aside(path)
        except OSError as second:
            raise (error if is_failed_call(second) else second) from None


def rename_unless_open(source: str, target: str) -> bool:
    """False if the target has to be set aside, which takes two steps and so needs a record."""
    if deleted_open.must_step_aside(target, "replace-open"):
        return False
    try:
        rename(source, target)
    except OSError as error:
        if not deleted_open.explains(error, target, "replace-open"):
            raise
        return False
    late_names.renamed(source, target)
    return True


def make_way(path: str) -> None:
    """Delete a file that is about to be written anew. If it stays open, it is left to be overwritten."""
    try:
        delete(path, seconds=_BRIEF_SECONDS)
    except OSError as error:
        if not may_be_open(path, error) or attempt(system.readlink, path) or probe.missing(path, "overwrite"):
            raise
        if descriptors.is_mapped(path):  # somebody's memory would change
            raise
        remark = "cannot delete a file that is open; overwriting it, so its readers see it change"
        report.fallback(mounts.label(path), "open target", remark)


def needs_closing(path: str) -> bool:
    return probe.missing(path, "rename", "unlink") == ["rename"] and bool(probe.missing(path, "unlink-open"))


def may_be_open(path: str, error: OSError) -> bool:
    if error.errno in deleted_open.BUSY:
        is_allowed = error.errno != errno.EACCES or system.access(dirname(path), system.W_OK)
        return (
            is_allowed
            and not mounts.is_folder(path)
            and probe.missing(path, "unlink", "unlink-open") == ["unlink-open"]
        )
    return error.errno in probe.UNSUPPORTED and not mounts.is_folder(path) and needs_closing(path)

"""Which missing capability explains an error. Nothing is probed, so it goes by the call, the errno and the file."""

from __future__ import annotations

import errno
import os
from errno import EAGAIN, EBADF, EEXIST, EINVAL, EIO, EMFILE, ENODEV, ENOLCK, EPERM, EROFS, ESPIPE
from typing import Any

from ...base import refusals, report, settings, system
from ...base.errors import attempt
from ...filesystem import kinds, mounts, probe

# These mean "unsupported" from any call. The others are also what a disk says of a real fault.
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, 524)
_ALSO = {
    "open": (EPERM, EEXIST, EINVAL, EROFS),
    "write": (EPERM, EINVAL, ESPIPE, EIO),
    "read": (EBADF,),
    "truncate": (EPERM,),
    "rename": (EPERM, EROFS, EIO, EEXIST, EMFILE),
    "flock": (ENOLCK, EBADF, EIO),
    "fcntl": (ENOLCK, EBADF, EIO),
    "fsync": (EINVAL,),
    "mmap": (ENODEV,),
    "sendfile": (EAGAIN,),
    **dict.fromkeys(("chmod", "chown", "utime", "hard-link", "symlink"), (EPERM,)),
    "fifo": (EPERM, EINVAL),
}


def judge(call: str, error: Any, path: mounts.Place, was_synced: bool, *details: Any) -> None:
    if call == "library":
        return _judge_library(error, path, *details)
    is_possible = not path.mount.read_only or call in ("flock", "fcntl", "mmap")
    if is_possible and error.errno in (*_UNSUPPORTED, *_ALSO.get(call, ())):
        if (call, error.errno) == ("write", EIO):
            cause = "write-after-fsync" if was_synced else None
        else:
            cause = _cause(call, error.errno, path, *details)
        if cause and not probe.known(path, cause):
            _record(path, cause, f"{call}: [Errno {error.errno}] {error.strerror}")


def _cause(call: str, number: int, path: str, *details: Any) -> str | None:
    found = attempt(system.stat, path)
    if call == "open":
        return _of_open(number, found, *details)
    if call == "rename":
        return _of_rename(number, path, *details)
    if call in ("write", "read", "fcntl"):
        return _of_descriptor(call, number, *details)
    if call in ("hard-link", "symlink"):
        return call if settings.current().links == "copy" else None
    if call in ("chmod", "chown", "utime") and number == EPERM and system.geteuid():
        return call if call != "chown" and found and found.st_uid == system.geteuid() else None
    return "directory-fsync" if call == "fsync" and mounts.is_folder(path) else call


def _of_open(number: int, found: os.stat_result | None, flags: int) -> str | None:
    if not found or flags & os.O_EXCL:
        return None
    if flags & os.O_ACCMODE == os.O_RDONLY:
        return "read-while-writing" if number == EPERM else None
    return "overwrite" if flags & os.O_TRUNC else "append" if flags & os.O_APPEND else "update"


def _of_rename(number: int, source: str, target_exists: bool) -> str | None:
    if probe.known(source, "unlink") is False:
        return None
    if number == EMFILE:
        return "rename-directory" if mounts.is_folder(source) else None
    if number in (EIO, EEXIST):
        return "replace" if target_exists and not mounts.is_folder(source) else None
    return "rename"


def _of_descriptor(call: str, number: int, flags: int) -> str | None:
    if call == "read":
        return "read-back" if flags & os.O_ACCMODE == os.O_RDWR else None
    if call == "fcntl":
        return None if number == EBADF and flags & os.O_ACCMODE == os.O_RDONLY else call
    return "append" if flags & os.O_APPEND else "random-write"


def _judge_library(error: Exception, path: mounts.Place, library: str) -> None:
    text = str(error).partition("\n")[0]
    was_refused, is_lock = refusals.is_refusal(str(error)), "to lock" in str(error) or "is locked" in text
    if is_lock:
        cause = "fcntl" if library == "sqlite3" else "flock"
        was_refused = was_refused or (text == "database is locked" and not _may_be_held(path))
    else:
        cause = "rename" if library in ("tensorflow", "safetensors") else "random-write"
    is_possible = is_lock or not (path.mount.read_only or path.mount.complete)
    if was_refused and is_possible and not probe.known_to_work(path, cause, *probe.LIKE_A_DISK * (not is_lock)):
        _record(path, cause, text, library)


def _may_be_held(path: mounts.Place) -> bool:
    """SQLite has the same words for a mount with no locks as for a lock that somebody holds."""
    held = attempt(mounts.read_file, "/proc/locks") or b""
    return kinds.kind_of(path.mount).fcntl == kinds.CLUSTER or b":%d " % system.stat(path).st_ino in held


def _record(path: str, cause: str, text: str, library: str | None = None) -> None:
    remark = f"{report.lacking([cause])}, it seems; FSSHIM=1 would have cured this: {text[:200]}"
    report.notice(mounts.label(path), cause, remark)
    report.record(report.WOULD_CURE, path, cause, text, library)

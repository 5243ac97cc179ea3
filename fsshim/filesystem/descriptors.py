"""Finding the descriptors that write a file, and pointing one at another file behind its owner's back."""

from __future__ import annotations

import contextlib
import fcntl
import os
import posix
import sys
from typing import Iterator

from . import mounts

_F_SETSIG, _F_GETSIG = 10, 11
_O_PATH = getattr(os, "O_PATH", 0)


def own() -> list[int]:
    return sorted(map(int, posix.listdir("/dev/fd" if sys.platform == "darwin" else "/proc/self/fd")))


def own_users(path: str, writers: bool = True) -> dict[str, list[int]]:
    """This process's descriptors that write `path` or a file below it, or that only read it, by file."""
    found: dict[str, list[int]] = {}
    for descriptor in own():
        name = file_used_by(descriptor, writers)
        if name and mounts.is_within(name, path):
            found.setdefault(name, []).append(descriptor)
    return found


def file_used_by(descriptor: int, writing: bool = True) -> str | None:
    """None if it is closed, is open for the other purpose, or its file has been deleted."""
    with contextlib.suppress(OSError):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if bool(flags & os.O_ACCMODE) == writing and not flags & _O_PATH and not is_deleted(descriptor):
            return mounts.descriptor_path(descriptor)
    return None


def is_deleted(descriptor: int) -> bool:
    """Object stores make up link counts, so on Linux the kernel's own view is asked."""
    if sys.platform == "darwin":
        return not posix.fstat(descriptor).st_nlink
    return posix.readlink(f"/proc/self/fd/{descriptor}") != mounts.descriptor_path(descriptor)


def other_writers(path: str) -> Iterator[str]:
    """The ids of other processes, as far as they are in view, that can write `path` or a file below it."""
    for process in posix.listdir("/proc") if sys.platform == "linux" else ():
        if not process.isdigit() or process == posix.readlink("/proc/self"):
            continue
        with contextlib.suppress(OSError):
            for entry in list(posix.scandir(f"/proc/{process}/fd")):
                with contextlib.suppress(OSError):
                    name = posix.readlink(entry.path)
                    if mounts.is_within(name, path) and not name.endswith(mounts.DELETED):
                        if entry.stat(follow_symlinks=False).st_mode & 0o200:
                            yield process


def redirect(descriptor: int, to: int) -> None:
    """Make `descriptor` a duplicate of `to`. Whatever lock it stood for stays with it."""
    set_tag(to, tag_of(descriptor))
    posix.dup2(to, descriptor, inheritable=posix.get_inheritable(descriptor))


def tag_of(descriptor: int) -> int:
    """A small number that belongs to the open file description, so it follows dup and fork and ends with close.

    It is the signal for asynchronous I/O, which is never sent for a regular file.
    """
    if sys.platform == "darwin":
        return posix.fstat(descriptor).st_ino
    return fcntl.fcntl(descriptor, _F_GETSIG)


def set_tag(descriptor: int, tag: int) -> None:
    if sys.platform != "darwin":
        fcntl.fcntl(descriptor, _F_SETSIG, tag)

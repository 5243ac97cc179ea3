"""This host's locks where bytes of /dev/zero cannot be locked (gVisor, Linux before 3.15): flock on a file each.

Whoever finds a file unlocked may delete it, so whoever locks one checks that it still has its name.
"""

from __future__ import annotations

import errno
import fcntl
import itertools
import os

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import join, split

# flock lets go in the middle of a conversion. While the file with this suffix is locked, nobody takes advantage.
CONVERTING = "-converting"
# The pause before each try. Somebody who only looks has the lock for a moment.
PAUSES = (0.0, 0.0002, 0.001)

_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_FILES_PER_SWEEP = 64

_prefixes: set[str] = set()
_count = itertools.count(1)


def open_or_make(path: str) -> int | None:
    """None if another process is making it."""
    _prefixes.add(path.rpartition(".")[0] + ".")
    if next(_count) % _FILES_PER_SWEEP == 0:
        sweep()
    with ignoring(errno.ENOENT, errno.EACCES):  # fs.protected_regular refuses O_CREAT on another user's file
        return system.open(path, _OPEN)
    with ignoring(errno.EEXIST):
        descriptor = system.open(path, _OPEN | os.O_CREAT | os.O_EXCL, 0o444)
        system.fchmod(descriptor, 0o444)  # whatever the umask
        return descriptor
    return None


def lock(descriptor: int, path: str, shared: bool) -> bool:
    """The caller unlocks if it fails."""
    with ignoring(errno.EAGAIN, errno.ENOENT):
        system.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        return system.fstat(descriptor)[1:3] == system.lstat(path)[1:3] and (shared or not is_held(path + CONVERTING))
    return False


def convert(descriptor: int, shared: bool) -> bool:
    """The caller holds the CONVERTING file. If it fails, the shared lock is still held."""
    with ignoring(errno.EAGAIN):
        if not shared:
            system.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    system.flock(descriptor, fcntl.LOCK_SH)
    return shared


def is_held(path: str, pauses: tuple[float, ...] = PAUSES) -> bool:
    """It deletes the file if it is not."""
    for pause in pauses:
        system.sleep(pause) if pause else None
        try:
            descriptor = system.open(path, _OPEN)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:  # its maker has yet to open it to others
            continue
        try:
            is_free = lock(descriptor, path, shared=False)
            if is_free:
                attempt(system.unlink, path)
            system.flock(descriptor, fcntl.LOCK_UN)  # a close is not enough, if a child was forked meanwhile
        finally:
            system.close(descriptor)
        if is_free:
            return False
    return True


def sweep() -> None:
    for folder, prefix in map(split, list(_prefixes)):
        for name in attempt(system.listdir, folder) or ():
            if name.startswith(prefix):
                attempt(is_held, join(folder, name), PAUSES[:1])

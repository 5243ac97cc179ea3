"""The kernel's lock on the file itself, which is taken as well so that processes without fsshim are kept out."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import posix
from typing import Callable

from ... import report
from ...errors import ignoring
from ...filesystem import descriptors, kinds, mounts, probe
from ...locks import FCNTL, FLOCK

# Makes the kernel's call for one family of locks, with any descriptor and operation.
Native = Callable[[int, int], None]

# The tag of a description that fsshim has met. A new one that takes over its number has none.
MET = 64


class KernelLock:
    def __init__(self, path: str, family: str, native: Native) -> None:
        self._path, self._family, self._native = path, family, native
        # Another description of the file, where the kernel cannot lock the caller's own.
        self._stand_in: int | None = None

    def lock(self, descriptor: int, operation: int, is_copy: bool) -> None:
        self._drop_stand_in(unlock=True)
        if is_copy:
            # Mountpoint refuses to overwrite a file that is open, and lockf needs a descriptor that can write.
            if self._family == FLOCK and kinds.kind_of(mounts.mount_of(self._path)).name != kinds.MOUNTPOINT:
                with contextlib.suppress(FileNotFoundError):
                    self._lock_stand_in(os.O_RDONLY, operation)
            return
        try:
            return self._native(descriptor, operation)
        except OSError as error:
            if not is_open_mode_rule(error, self._family, self._path):
                raise
        self._native(descriptor, fcntl.LOCK_UN)
        try:
            self._lock_stand_in(os.O_RDONLY if operation & fcntl.LOCK_SH else os.O_WRONLY, operation)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EISDIR):
                raise
            remark = "grants an exclusive flock only to writers; for a file that cannot be written it covers this host"
            report.fallback(mounts.mount_of(self._path).point, "flock on an unwritable file", remark)
            self._native(descriptor, operation ^ (fcntl.LOCK_EX | fcntl.LOCK_SH))

    def unlock(self, descriptor: int) -> None:
        self._drop_stand_in(unlock=True)
        self._native(descriptor, fcntl.LOCK_UN)

    def leave(self) -> None:
        """After a close, which leaves the lock to any forked relative."""
        self._drop_stand_in(unlock=False)

    def _lock_stand_in(self, mode: int, operation: int) -> None:
        self._stand_in = posix.open(self._path, mode)
        try:
            descriptors.set_tag(self._stand_in, MET)
            self._native(self._stand_in, operation)
        except BaseException:
            self.leave()
            raise

    def _drop_stand_in(self, unlock: bool) -> None:
        stand_in, self._stand_in = self._stand_in, None
        with ignoring():
            if stand_in is not None and descriptors.tag_of(stand_in):  # else a daemon has closed every descriptor
                try:
                    if unlock:
                        self._native(stand_in, fcntl.LOCK_UN)
                finally:
                    posix.close(stand_in)


def is_open_mode_rule(error: OSError, family: str, path: str) -> bool:
    """Whether this is NFS refusing an exclusive flock to a reader, or a shared one to a writer."""
    # In a folder that cannot be probed, an open descriptor and EBADF from a working flock leave no other reading.
    if error.errno != errno.EBADF or family == FCNTL or probe.ask(path, ["flock-any-mode"])["flock-any-mode"].works:
        return False
    remark = "ties flock to the open mode; locking through a second descriptor"
    report.fallback(mounts.mount_of(path).point, "flock open mode", remark)
    return True

"""The probe's files: making one, and learning what the mount itself holds, whatever the kernel has cached."""

from __future__ import annotations

import errno
import fcntl
import os

from ..base import system
from ..base.errors import attempt, ignoring, is_failed_call
from . import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# Larger than a page, so that the kernel cannot merge two writes into one sequential one.
A, B, C = (bytes([letter]) * 8192 for letter in b"abc")
# On some mounts a file is finished, or a name appears, a moment after the call returns.
_LAG_SECONDS = 2.0
# What a mount answers to a call that it does not take. No bad moment gives these.
REFUSALS: tuple[int, ...] = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, 524, errno.EPERM, errno.EINVAL, errno.EBADF)
REFUSALS += (errno.ESPIPE, errno.ENODEV, errno.EEXIST, errno.EMFILE, errno.ENOTEMPTY)


class Unsupported(Exception):
    """The mount reported success and did something else."""


class Untestable(Exception):
    """What failed was the preparation, not the operation under test."""


class Hangs(Exception):
    """The call got no answer, while the mount answered others."""


class closing:
    """Closes a descriptor. An error from that counts, unless there already is one."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __enter__(self) -> int:
        return self._descriptor

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        attempt(system.close, self._descriptor) if error else system.close(self._descriptor)


class preparing:
    """In this block, a refusal says nothing about the capability."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, OSError) and is_failed_call(error):
            raise Untestable(f"a plain write failed: {error.strerror}") from error


def opened(path: str, flags: int = os.O_RDONLY) -> closing:
    return closing(system.open(path, flags, 0o600))


def created(path: str, data: bytes = A) -> closing:
    """A new file, still open after a first write."""
    with preparing():
        descriptor = system.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            system.write(descriptor, data)
        except BaseException:
            attempt(system.close, descriptor)
            raise
    return closing(descriptor)


def store(path: str, data: bytes = A) -> str:
    """A new file that the mount has finished."""
    with preparing(), created(path, data):
        pass
    soon(lambda: size_of(path) == len(data))
    return path


def make_folder(path: str) -> str:
    with preparing():
        system.mkdir(path, 0o755)
        if system.lstat(path).st_mode & 0o700 != 0o700:  # the job's umask
            attempt(system.chmod, path, 0o700)
    return path


def soon(condition: Callable[[], object]) -> bool:
    return bool(system.wait_until(lambda: attempt(condition), _LAG_SECONDS, longest_pause=0.5))


def size_of(path: str) -> int:
    mounts.refresh(path)
    return system.stat(path).st_size


def expect(path: str, data: bytes, before: bytes = b"") -> None:
    """Only a file that is as it was `before`, or empty, may still be on its way."""
    seen = [before]

    def has_changed() -> bool:
        seen.append(stored_bytes(path) if size_of(path) else b"")
        return seen[-1] not in (before, b"")

    if not soon(has_changed) or seen[-1] != data:
        raise Unsupported("reports success but stores the wrong bytes")


def stored_bytes(path: str) -> bytes:
    with opened(path) as descriptor:
        return read_uncached(descriptor)


def read_uncached(descriptor: int) -> bytes:
    """From the start of the file. The page cache would answer with what we meant to write."""
    size = 8 * len(A)
    if hasattr(os, "O_DIRECT"):
        attempt(system.posix_fadvise, descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        with ignoring(errno.EINVAL), system.mmap(-1, size) as aligned:
            system.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            return aligned[: system.preadv(descriptor, [aligned], 0)]
        system.fcntl(descriptor, fcntl.F_SETFL, 0)
    return system.pread(descriptor, size, 0)

"""Telling whether a file on a mount is still the one that was seen, where times alone mislead."""

from __future__ import annotations

import _io
import zlib
from typing import NamedTuple

from ..base import system
from ..base.errors import ignoring
from . import kinds, mounts

# Up to this size the bytes decide. Beyond it, reading them again would cost as much as the publish.
CHECKSUM_LIMIT = 4 << 20
_CHUNK = 1 << 20
_LONGEST_ROW = 4096
_SECOND = 10**9
_FINISHING_SECONDS = 3.0


class Version(NamedTuple):
    size: int
    mtime_ns: int | None
    checksum: int | None = None


def version_of(path: str) -> Version | None:
    try:
        found = system.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Version(found.st_size, found.st_mtime_ns)


def once_finished(path: str, size: int) -> Version:
    """Of a file that was just closed with `size` bytes.

    HDFS finishes a file after close has returned, and the kernel would remember the earlier size for a minute.
    """
    for waited in system.attempts(_FINISHING_SECONDS, longest_pause=0.5):
        if waited:
            mounts.refresh(path)
        now = version_of(path)
        if not now or now.size >= size:
            break
    return now if now and now.size == size else Version(size, None)


def await_empty(path: str, version: Version | None) -> None:
    """rclone stores an empty file after close has returned, undoing what was done meanwhile. It makes a reader wait."""
    if version and not version.size and kinds.has(path, kinds.Quirk.READER_WAITS_FOR_WRITER):
        with ignoring():
            system.close(system.open(path, system.O_RDONLY))


def with_checksum(version: Version, same_bytes_at: str) -> Version:
    """A large file needs one only if its time may yet change: an object store's own is in whole seconds."""
    if version.size > CHECKSUM_LIMIT and version.mtime_ns is not None and not version.mtime_ns % _SECOND:
        return version
    return version._replace(checksum=checksum(same_bytes_at, version.size))


def matches(path: str, version: Version | None, thorough: bool = False) -> bool:
    """`thorough` also catches a change to a small file that kept the size, within one tick of the mount's clock."""
    now = version_of(path)
    if now is None or version is None:
        return now is None and version is None
    if now.size != version.size or now.size == 0:
        return now.size == version.size
    if version.checksum is not None and (now.mtime_ns != version.mtime_ns or (thorough and now.size <= CHECKSUM_LIMIT)):
        return checksum(path, now.size) == version.checksum
    if version.mtime_ns is None or now.mtime_ns is None or now.mtime_ns == version.mtime_ns:
        return True
    # Once an upload settles, an object store's time takes the place of the host's.
    is_rounded = now.mtime_ns % _SECOND == 0 and version.mtime_ns % _SECOND != 0
    return is_rounded and abs(now.mtime_ns - version.mtime_ns) < 2 * _SECOND


def checksum(path: str, length: int) -> int:
    value = 0
    with _io.open(path, "rb") as file:
        for start in range(0, length, _CHUNK):
            value = zlib.crc32(file.read(min(_CHUNK, length - start)), value)
    return value


def same_bytes(first: str, second: str, length: int, starts: tuple[int, int] = (0, 0)) -> bool:
    with _io.open(first, "rb") as one, _io.open(second, "rb") as other:
        one.seek(starts[0])
        other.seek(starts[1])
        for done in range(0, length, _CHUNK):
            wanted = min(_CHUNK, length - done)
            chunk = one.read(wanted)
            if len(chunk) != wanted or chunk != other.read(wanted):
                return False
    return True


def last_row(path: str, end: int) -> bytes:
    with _io.open(path, "rb") as file:
        tail = file.read(end - file.seek(max(end - _LONGEST_ROW, 0)))
    return tail[tail.rfind(b"\n", 0, -1) + 1 :]


def contains(path: str, row: bytes) -> bool:
    """Whether it starts a line of the file."""
    window = b"\n"
    with _io.open(path, "rb") as file:
        while b"\n" + row not in window and (chunk := file.read(_CHUNK)):
            window = window[-len(row) :] + chunk
    return b"\n" + row in window

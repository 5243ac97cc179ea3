"""sendfile and copy_file_range, which some mounts refuse or give up half way; and writes at a chosen place."""

from __future__ import annotations

import errno
import os
from stat import S_ISREG
from typing import Callable

from ..base import report, system
from ..base.errors import attempt
from ..copies import takeover
from ..copies.entries import UPDATE
from ..files import streams
from ..filesystem import descriptors, mounts, probe

_CHUNK = 1 << 20
# The most that Linux moves in one call.
_LIMIT = 0x7FFFF000
# Reading and writing report a real fault by themselves, except one from an earlier write, which is told only once.
_REFUSALS = (probe.UNSUPPORTED | {errno.EAGAIN, errno.ENODATA, errno.EACCES, errno.EXDEV}) - {errno.EIO, errno.EBADF}


def seek(descriptor: int, offset: int, whence: int, native: Callable[[int, int, int], int]) -> int:
    """The write that follows goes unseen, so a descriptor that streams moves to a copy now if it leaves the end."""
    if (offset, whence) != (0, os.SEEK_CUR) and whence in (0, 1, 2) and _is_streaming(descriptor, offset):
        size = _size(descriptor)
        position = offset + (0, system.lseek(descriptor, 0, os.SEEK_CUR), size)[whence]
        if position >= 0:
            _prepare(descriptor, position, size)
            streams.ends.pop(descriptor, None)
            return native(descriptor, position, os.SEEK_SET)
    return native(descriptor, offset, whence)


def write_at(descriptor: int, offset: int, native: Callable[[], int]) -> int:
    if not _is_streaming(descriptor, offset) or offset < 0:
        return native()
    _prepare(descriptor, offset, size := _size(descriptor))
    written = native()
    if descriptor in streams.names:
        streams.ends[descriptor] = max(size, offset + written)
    return written


def finish(
    source: int, target: int, count: int, start: int | None, at: int | None, refusal: OSError | None = None
) -> int | None:
    """Copy by reading and writing. An offset of None is the descriptor's own. None means that the refusal stands."""
    places = [place for place in (mounts.locate(each, for_locks=True) for each in (target, source)) if place]
    if not places or not _would_a_disk_do_it(source, target, count, start, at, refusal):
        return None
    if refusal and refusal.errno not in _REFUSALS:
        if refusal.errno != errno.EIO or not probe.missing(places[0], "sendfile"):
            return None
    done, count = 0, min(count, _LIMIT)
    position = system.lseek(source, 0, os.SEEK_CUR) if start is None else start
    while done < count and (data := system.pread(source, min(_CHUNK, count - done), position + done)):
        done += system.write(target, data) if at is None else system.pwrite(target, data, at + done)
        if start is None:
            system.lseek(source, position + done, os.SEEK_SET)
    if done:
        report.fallback(mounts.label(places[0]), "sendfile", f"{report.lacking(['sendfile'])}; reading and writing")
    return done


def _is_streaming(descriptor: int, offset: int) -> bool:
    target = streams.names.get(descriptor) if type(descriptor) is int and isinstance(offset, int) else None
    if not target or probe.known(target, "random-write"):
        return False
    return descriptor in streams.of(target) and not descriptors.appends(descriptor)


def _size(descriptor: int) -> int:
    return max(streams.written_size(descriptor), system.lseek(descriptor, 0, os.SEEK_CUR))


def _prepare(descriptor: int, offset: int, size: int) -> None:
    if offset != size and probe.missing(streams.names[descriptor], "random-write"):
        streams.ends[descriptor] = size
        takeover.take_over(streams.names[descriptor], UPDATE)


def _would_a_disk_do_it(
    source: int, target: int, count: int, start: int | None, at: int | None, refusal: OSError | None
) -> bool:
    one, other = attempt(system.fstat, source), attempt(system.fstat, target)
    if not one or not other or not S_ISREG(one.st_mode) or not S_ISREG(other.st_mode) or descriptors.appends(target):
        return False
    if refusal and refusal.errno == errno.EXDEV and one.st_dev != other.st_dev:
        return False
    return min(count, start or 0, at or 0) >= 0 and (one.st_dev, one.st_ino) != (other.st_dev, other.st_ino)

"""Calls that open a stream, go back in it, duplicate it or end it. One that the mount cannot take moves it to a copy.

A function returns None to leave its call to the kernel, which then finds the caller's descriptor on the copy.
"""

from __future__ import annotations

import errno
import os

from ..base import system
from ..base.errors import attempt, ignoring
from ..calls import metadata
from ..filesystem import kinds, mounts, probe
from ..filesystem.kinds import Quirk
from . import descriptions, processes, seccomp, stream_ends, streams
from .caller import Call, as_int
from .streams import Stream

_MOST_AT_ONCE = 0x7FFFF000  # the kernel's own limit for one write
_PIECE = 8 << 20
_FALLOC_FL_KEEP_SIZE = 1
# A larger file is taken for a program's output, which is complete, and not for a script's log, which will grow.
_LARGEST_LOG = 64 << 20


def hand_over(call: Call, ours: int, target: str, flags: int) -> int:
    """Give the caller a descriptor that writes the mount, and return its number there. `ours` is kept."""
    is_in_place = not probe.missing(target, *probe.IN_PLACE)
    number = call.install_among(ours, seccomp.WATCHED if is_in_place else seccomp.STREAMED, flags)
    is_followed = number is not None or is_in_place
    number = call.install(ours, None, flags) if number is None else number
    stream = Stream(descriptions.add(call, number), ours, is_in_place)
    streams.add(stream)
    stream_ends.watch()
    if not is_followed and flags & os.O_RDWR:  # its reads would go unseen
        attempt(stream.move, call)
    return number


def join(call: Call, target: str, flags: int) -> int | None:
    """Let a second appender write through the first one's descriptor, which is all that the mount would allow."""
    for stream in streams.of(target) if flags & os.O_APPEND and not flags & (os.O_TRUNC | os.O_EXCL) else ():
        with stream.lock:
            if stream.is_on_mount() and stream.name == target and not stream.is_in_place:
                if stream.appends() and stream.access in (os.O_RDWR, flags & os.O_ACCMODE):
                    number = call.install_among(stream.ours, seccomp.STREAMED, flags)
                    number = call.install(stream.ours, None, flags) if number is None else number
                    stream.descriptions = [
                        *filter(lambda each: each.is_open(), stream.descriptions),
                        descriptions.add(call, number),
                    ]
                    return number
    return None


def seek(call: Call, number: int, offset: int, whence: int, *_: int) -> int | None:
    stream = streams.at(call, number)
    if not stream or stream.is_in_place:
        return None
    with stream.lock:
        if not stream.is_on_mount():  # another thread's call has just moved it
            return None
        end = stream.end()
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: system.lseek(stream.ours, 0, os.SEEK_CUR), os.SEEK_END: end}
        origin = origins.get(as_int(whence))
        if origin is not None and origin + offset == end:
            return system.lseek(stream.ours, end, os.SEEK_SET)
        only_appends = stream.appends() and stream.access == os.O_WRONLY
        if origin is not None and origin + offset >= 0 and not only_appends and stream.can_move_for(call):
            stream.move(call)
    return None


def write_at(call: Call, number: int, address: int, size: int, offset: int, *_: int) -> int | None:
    """One that comes next in order is made here, so that two threads' writes cannot overtake each other."""
    stream = streams.at(call, number)
    if not stream or stream.is_in_place or offset < 0 or stream.appends():
        return None
    with stream.lock:
        if stream.is_on_mount() and offset == stream.end() and 0 <= size <= _MOST_AT_ONCE:
            for start in range(0, size, _PIECE):
                data = call.read(address + start, min(_PIECE, size - start))
                stream.pwritten = offset + start + system.pwrite(stream.ours, data, offset + start)
                if stream.pwritten < offset + start + len(data):
                    return stream.pwritten - offset
            return size
        stream.move(call)
    return None


def write_pieces_at(call: Call, number: int, _pieces: int, _count: int, offset: int, *_: int) -> None:
    stream = streams.at(call, number)
    if stream and not stream.is_in_place and offset >= 0 and not stream.appends():
        stream.move(call)


def read(call: Call, number: int, offset: int = -1) -> int | None:
    """An `offset` of -1 stands for the position, as it does for preadv2."""
    stream = streams.at(call, number)
    if not stream or stream.is_in_place or stream.access != os.O_RDWR:
        return None
    with stream.lock:
        if stream.is_on_mount():
            if (system.lseek(stream.ours, 0, os.SEEK_CUR) if offset == -1 else offset) >= stream.end():
                return 0
        stream.move(call)
    return None


def resize(call: Call, stream: Stream, name: str, length_or_mode: int) -> int | None:
    """ftruncate and fallocate."""
    if stream.is_in_place or (name == "fallocate" and as_int(length_or_mode) == _FALLOC_FL_KEEP_SIZE):
        return None
    with stream.lock:
        if stream.is_on_mount() and name == "ftruncate" and length_or_mode == stream.end():
            return 0
        stream.move(call)
    return None


def map_shared(call: Call, stream: Stream) -> None:
    if stream.access == os.O_RDWR:
        if not stream.is_in_place or probe.missing(stream.name, "mmap"):
            stream.move(call)
        stream.is_mapped = True


def sync(call: Call, stream: Stream) -> bool:
    """False if it has just left the mount. On Mountpoint this ends the upload, and no later write is trapped."""
    name = stream.name
    with stream.lock:
        if not stream.is_on_mount():
            return False
        metadata.fsync(stream.ours, name, lambda: system.fsync(stream.ours))
        if not stream.is_in_place and not probe.known(name, "write-after-fsync") and stream.can_move_for(call):
            attempt(stream.move, call)
    return True


def close(call: Call, stream: Stream, number: int) -> None:
    """If it is the last, ours goes first, and hears what the mount has to say."""
    this = [(call.process, number)]
    if ends_at_any_close(stream) and stream.find([call.process]) != this and stream.holders() == {call.process}:
        return _move_log(call, stream)
    try:
        stream.close(lambda: stream.find([call.process]) == this == stream.find())
    except OSError:
        attempt(call.install, 0, number)  # the number stays taken, since the caller's own close will not be made
        raise


def duplicate(call: Call, number: int, lowest: int = 0, flags: int = 0) -> int | None:
    """dup and F_DUPFD give a number that is followed too."""
    stream = streams.at(call, number)
    if not stream or as_int(lowest) > seccomp.STREAMED.start:
        return None
    with stream.lock:
        return call.install_among(stream.ours, seccomp.STREAMED, flags) if stream.is_on_mount() else None


def duplicate_to(call: Call, number: int, new: int, *_: int) -> None:
    """dup2 and dup3. Reads are trapped at our numbers only, and a shell closes a duplicate at each use of `>&4`."""
    stream = streams.at(call, number)
    if stream and as_int(new) not in seccomp.STREAMED and stream.can_move_for(call):
        if stream.access == os.O_RDWR or (as_int(new) and kinds.has(stream.name, Quirk.CHILD_CLOSE_ENDS_UPLOAD)):
            attempt(stream.move, call)


def wait(call: Call, child: int, _status: int, options: int, *_: int) -> None:
    """A parent that shares a stream waits here and not in the kernel, so that it can follow if its child moves that."""
    if any(not stream.is_in_place and call.process in stream.holders() for stream in streams.of("/")):
        with streams.waiting(call):
            if not options & os.WNOHANG:
                system.wait_until(lambda: call.is_signalled() or processes.has_news(call.process, as_int(child)))
            _sharing_with_child(call)


def starting_program(call: Call) -> None:
    """A process that replaces itself keeps its descriptors, so only one that shares them with its parent counts."""
    parent = processes.parent(call.process)
    if any(parent in stream.holders() for stream in streams.of("/")):
        _sharing_with_child(call)


def _sharing_with_child(call: Call) -> None:
    """A child closes all that it has inherited. If that ends the upload, a write that follows needs a copy."""
    for stream in streams.of("/"):
        with stream.lock:
            if stream.is_on_mount() and ends_at_any_close(stream) and stream.is_held_by(call):
                if kinds.has(stream.name, Quirk.CHILD_CLOSE_ENDS_UPLOAD) or not _is_uploading(stream):
                    _move_log(call, stream)


def _is_uploading(stream: Stream) -> bool:
    """This changes nothing, and Mountpoint accepts it only during an upload."""
    with ignoring(errno.EPERM):
        system.fchown(stream.ours, -1, -1)
        return True
    return False


def _move_log(call: Call, stream: Stream) -> None:
    """The mount does not count a close that comes before the first write."""
    with stream.lock, ignoring():
        if stream.is_on_mount() and 0 < stream.end() <= _LARGEST_LOG:
            stream.move(call)


def ends_at_any_close(stream: Stream) -> bool:
    return not stream.is_in_place and kinds.child_may_end_upload(mounts.mount_of(stream.name))

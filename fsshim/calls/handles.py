"""File objects that write straight to the mount for as long as they can, and then move to a copy.

A buffer takes an exception from `write` to mean that nothing was written, and one can arrive between any two bytecodes.
So no Python runs after a read or a write: what has to be checked is checked when the method is looked up.
"""

from __future__ import annotations

import _io
import errno
import os
import weakref
from typing import Any, Callable

from ..base import report, runtime, system
from ..base.errors import is_failed_call
from ..copies import attaching, entries, takeover, writeback, writing
from ..copies.copy import Copy
from ..copies.entries import STREAM, UPDATE
from ..files import streams
from ..filesystem import descriptors, kinds, mounts, probe
from . import opening

open_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()


class Handle(_io.FileIO):
    """What a file object does once it is on a copy."""

    _copy: Copy | None = None
    _process = 0
    # io asks for the descriptor while it builds the layers above, which is not the job asking.
    _is_built = False
    _lent = False
    _abandoned = False
    _is_closing = False

    def fileno(self) -> int:
        if self._is_built and not self._lent and not self.closed:
            self._lend()
            self._lent = True
        return super().fileno()

    def truncate(self, size: int | None = None) -> int:
        if self._copy and self.writable():
            attaching.changing(self._copy, STREAM)
        return super().truncate(size)

    def close(self) -> None:
        if self.closed or not self.closefd:
            return super().close()
        try:
            opening.close(super().fileno(), super().close)
        except OSError as error:
            if self._abandoned and is_failed_call(error) and self._copy:  # nobody is there to catch it
                writing.fail(str(error.filename), error)
            raise

    def _dealloc_warn(self, source: object) -> None:
        self._abandoned = True
        super()._dealloc_warn(source)  # type: ignore[misc]

    def __del__(self) -> None:
        self._abandoned = True
        super().__del__()

    def _lend(self) -> None:
        if self._copy and self.readable() and "a" not in self.mode:
            attaching.mapping(self._copy)

    def _flushed(self) -> None:
        if self._copy:
            writeback.flushed(self._copy) if self._process == runtime.process.id else writing.adopt_if_cleaned(
                self._copy
            )


class _Prepared:
    """One of FileIO's own methods, handed out once `prepare` has run. That may return another in its place."""

    def __init__(self, prepare: Callable[[Any], Any]) -> None:
        self._prepare = prepare

    def __set_name__(self, _: type, name: str) -> None:
        self._method = getattr(_io.FileIO, name)

    def __get__(self, stream: Any, _: type) -> Any:
        is_streaming = stream is not None and not stream.closed and stream._is_streaming()
        return (is_streaming and self._prepare(stream)) or self._method.__get__(stream, _io.FileIO)


class Stream(Handle):
    """A file on a mount that may take only sequential writes. The mount is probed when the job first does more."""

    _children = 0
    # Whether the next write may not simply follow the last.
    _displaced = False
    # Mountpoint ends the upload at fsync. It and rclone also do when a duplicate is closed.
    _synced = _has_ended = False
    # It started empty and was never synced, so the mount holds nothing that a spare would have to protect.
    _is_expendable = False
    _is_buffered = True
    _has_left = False

    def _prepare_write(self) -> None:
        if self._children != runtime.process.children_started or self._process != runtime.process.id:
            self._heed_relatives()
            if not self._is_streaming():
                return
        if self._displaced and "a" not in self.mode and self.tell() != self._size() and self._lacks("random-write"):
            self._stage(UPDATE)
        elif self._has_ended or (self._synced and self._lacks("write-after-fsync")):
            self._stage()
        elif self._displaced:
            self._displaced = False
            streams.ends.pop(self._number(), None)

    def _prepare_read(self) -> None:
        if self.readable():
            if not descriptors.flags_of(self._number()) & os.O_RDWR or self._lacks("read-back"):
                return self._stage()
            streams.ends[self._number()], self._displaced = self._size(), True

    write: Any = _Prepared(_prepare_write)
    read: Any = _Prepared(_prepare_read)
    readall: Any = _Prepared(_prepare_read)
    readinto: Any = _Prepared(_prepare_read)
    seek: Any = _Prepared(lambda self: self._seek)

    def _seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset, whence) == (0, os.SEEK_CUR) or not self.seekable() or not self._is_streaming():
            return super().seek(offset, whence)
        size = streams.ends[self._number()] = self._size()
        self._displaced = True
        position = super().seek(*((size + offset, os.SEEK_SET) if whence == os.SEEK_END else (offset, whence)))
        if self._lent:
            # numpy writes through a duplicate, closes it, and seeks to where it stopped. The mount may show no size.
            if not system.fstat(self._number()).st_size:
                streams.ends[self._number()] = max(size, position)
            self._has_ended = bool(position) and self._ends_at_any_close(by_this_process=True)
        if not self._is_buffered and position != size:  # whoever has no buffer may have kept `write`
            self._prepare_write()
        return position

    def truncate(self, size: int | None = None) -> int:
        if self.writable() and self._is_streaming():
            size = self.tell() if size is None else size
            if size == self._size():
                return size
            if size >= 0 and self._lacks("truncate", "random-write"):
                self._stage()
        return super().truncate(size)

    def close(self) -> None:
        if not self.closed and self._is_streaming() and self._process == runtime.process.id:
            if self._children != runtime.process.children_started:
                descriptors.set_left(self._number(), True)
        super().close()

    def _lend(self) -> None:
        # C code takes a write-only descriptor for sequential output. With any other it may do anything.
        if self.readable() and self._is_streaming():
            if not descriptors.flags_of(self._number()) & os.O_RDWR or self._lacks(*probe.IN_PLACE):
                self._stage()
        super()._lend()

    def _flushed(self) -> None:
        self._is_streaming()
        super()._flushed()

    def _number(self) -> int:
        return _io.FileIO.fileno(self)

    def _target(self) -> str:
        return streams.names.get(self._number()) or mounts.descriptor_path(self._number())

    def _size(self) -> int:
        return streams.written_size(self._number())

    def _lacks(self, *capabilities: str) -> bool:
        return bool(probe.missing(self._target(), *capabilities))

    def _is_streaming(self) -> bool:
        """Another open, a rename or a read may have moved the descriptor onto a copy."""
        if not self._has_left:
            with streams.guards[self._number()]:
                if self._number() in streams.names:
                    return True
            self._copy, self._has_left = attaching.copy_behind(self._number()), True
        return False

    def _stage(self, access: str = STREAM) -> None:
        takeover.take_over(mounts.descriptor_path(self._number()), access, self._is_expendable)
        if self._is_streaming():
            raise report.error(errno.ESTALE, "the file was deleted or replaced while it was being written", self.name)

    def _ends_at_any_close(self, by_this_process: bool = False) -> bool:
        kind = kinds.kind_of(mounts.mount_of(self._target()))
        ends = kind.any_close_ends_upload or (by_this_process and kind.name == kinds.MOUNTPOINT)
        return ends and self._lacks("random-write")

    def _heed_relatives(self) -> None:
        """A child has been given the descriptor, or this process is that child."""
        descriptor = self._number()
        target = self._target()
        if descriptors.flags_of(descriptor) & descriptors.LEFT:
            if descriptors.appends(descriptor) and entries.indexed_folder(target):
                return self._stage()
            if entries.indexed_folder(target) or (descriptors.is_deleted(descriptor) and self._lacks("rename")):
                reason = "a forked relative has moved the file, which this descriptor cannot follow; open it anew"
                raise report.error(errno.ESTALE, reason, self.name)
            descriptors.set_left(descriptor, False)
        if self._process == runtime.process.id and self._ends_at_any_close():
            self._has_ended = bool(self._size() or any(descriptors.other_users(target)))
            self._children = runtime.process.children_started


def after_fsync(descriptor: int) -> None:
    stream = open_streams.get(descriptor)
    if stream is not None:
        stream._is_expendable, stream._synced = False, True

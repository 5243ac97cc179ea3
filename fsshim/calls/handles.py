"""File objects that write straight to the mount for as long as they can, and then move to a copy.

A buffer takes an exception from `write` to mean that nothing was written, and one can arrive between any two bytecodes.
So no Python runs after a read or a write: what has to be checked is checked when the method is looked up.
"""

from __future__ import annotations

import _io
import contextlib
import errno
import io
import os
import posix
import sys
import weakref
from typing import Any, Callable

from .. import report, runtime
from ..errors import is_failed_call, to_the_end
from ..filesystem import descriptors, kinds, mounts, probe, supervision
from ..staging import attaching, entries, pending, streams
from ..staging.copies import Copy
from ..staging.entries import STREAM, UPDATE
from . import opening

_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
_outer_files: weakref.WeakSet[Any] = weakref.WeakSet()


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
                pending.fail(str(error.filename), error)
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
        if self._copy and self._process == runtime.process.id:
            pending.flushed(self._copy)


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
            if not posix.fstat(self._number()).st_size:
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
        attaching.take_over(mounts.descriptor_path(self._number()), access, self._is_expendable)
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


class _Flushing:
    """Tells the copy of a flush, which io's own buffers keep to themselves."""

    raw: Any

    def __repr__(self) -> str:
        return f"<_io.{super().__repr__()[1:]}"

    def flush(self) -> None:
        if self.raw is None or self.raw.closed or not self.raw._is_closing:
            super().flush()  # type: ignore[misc]
            return self.raw._flushed()
        with contextlib.suppress(ValueError):  # a close that was interrupted has freed the buffer
            super().flush()  # type: ignore[misc]

    def close(self) -> None:
        if self.raw is not None and not self.raw.closed and not self.raw._is_closing:
            try:
                to_the_end(super().flush)  # type: ignore[misc]
            except OSError as error:
                if is_failed_call(error):
                    self.raw._is_closing = True
                    super().close()  # type: ignore[misc]
                raise
            self.raw._is_closing = True
        super().close()  # type: ignore[misc]


class BufferedWriter(_Flushing, io.BufferedWriter):
    pass


class BufferedRandom(_Flushing, io.BufferedRandom):
    pass


# A mount is taken for deficient until it has been probed, so a job on a healthy one can meet these. It sees io's names.
for _ours, _name in ((Stream, "FileIO"), (BufferedWriter, "BufferedWriter"), (BufferedRandom, "BufferedRandom")):
    _ours.__module__, _ours.__name__, _ours.__qualname__ = "_io", _name, _name


def open_file(native: Callable[..., Any], target: str | None, file: Any, mode: str, *options: Any) -> Any:
    """io.open, which is `native`, for a real path or a descriptor. `options` are the rest of its arguments."""
    buffering, encoding, errors, newline, closefd, opener = options
    writes = isinstance(mode, str) and not set(mode).isdisjoint("wxa+")
    is_own_open = opener is None and not isinstance(file, int)
    if target and is_own_open:
        opener = _opener(target, writes)
    if not writes or (target and probe.known_to_work(target, *probe.LIKE_A_DISK) and not opening.is_busy(target)):
        return native(file, mode, buffering, encoding, errors, newline, closefd, opener)

    # Let io check the arguments and choose the layers, on a file where that has no effect.
    model = native("", mode, buffering, encoding, errors, newline, closefd or isinstance(file, int), _null)
    model.close()  # the job may count on getting the lowest number that is free
    raw_mode = "".join(letter for letter in mode if letter in "rwxa+")
    raw = Stream(file if isinstance(file, int) else os.fspath(file), raw_mode, closefd, opener)
    try:
        is_fresh = not set(mode).isdisjoint("wx")
        if not is_own_open:
            _adopt(raw, is_fresh and raw.closefd and (opener is not None or "+" not in mode))
        raw._process, raw._children = runtime.process.id, runtime.process.children_started
        raw._is_expendable, raw._is_buffered = is_fresh and not isinstance(file, int), buffering != 0
        if raw._is_streaming():
            _streams[raw._number()] = raw
        elif raw._copy and raw.closefd:
            descriptors.on_copies.add(_io.FileIO.fileno(raw))
        outer = _layers(raw, model, buffering, newline)
        _outer_files.add(outer)
        raw._is_built = True
        return outer
    except BaseException:
        raw.close()
        raise


def descriptor_of(file: Any) -> Any:
    """`file.fileno()`, for a call that leaves the bytes alone and so needs no copy."""
    raw = file.buffer if type(file) is _io.TextIOWrapper else file
    raw = raw.raw if isinstance(raw, _Flushing) else raw
    if not isinstance(raw, Handle):
        return file.fileno()
    descriptor = _io.FileIO.fileno(raw)
    # A shared lock needs a descriptor that can read, as the file object can.
    return raw.fileno() if raw.readable() and not descriptors.flags_of(descriptor) & os.O_RDWR else descriptor


def after_fsync(descriptor: int) -> None:
    stream = _streams.get(descriptor)
    if stream is not None:
        stream._is_expendable, stream._synced = False, True


def _adopt(raw: Stream, is_fresh: bool) -> None:
    """The descriptor was opened by the job's own means."""
    descriptor = raw._number()
    if is_fresh:
        opening.return_to_mount(descriptor)
    if descriptor not in streams.of(mounts.descriptor_path(descriptor)):
        streams.names.pop(descriptor, None)
        if descriptors.file_used_by(descriptor) and mounts.locate(descriptor):
            streams.add(descriptor)
    raw._displaced = not is_fresh


def _layers(raw: Handle, model: Any, buffering: int, newline: str | None) -> Any:
    buffered = getattr(model, "buffer", model)
    if type(buffered) is _io.FileIO:
        return raw
    size = buffering if buffering > 1 else max(raw._blksize, io.DEFAULT_BUFFER_SIZE)  # type: ignore[attr-defined]
    outer: Any = (BufferedRandom if raw.readable() else BufferedWriter)(raw, size)
    if model is not buffered:
        outer = io.TextIOWrapper(outer, model.encoding, model.errors, newline, model.line_buffering)
        outer.mode = model.mode
    return outer


def _opener(target: str, supervised: bool) -> Callable[[Any, int], int]:
    def open_descriptor(name: Any, flags: int) -> int:
        # Unmarked, `fsshim run --native` would give every writer a copy, as it cannot follow one that streams.
        with report.naming(name), supervision.own_work():
            descriptor = opening.open_descriptor(target, flags, 0o666, supervised=supervised)
            return posix.open(name, flags, 0o666) if descriptor is None else descriptor

    return open_descriptor


def _null(name: str, flags: int) -> int:
    return posix.open(os.devnull, os.O_RDWR)


def _flush_open_files() -> None:
    """Python flushes them only after the exit hooks, if at all."""
    # Standard output too, which may have been pointed at a copy.
    redirected = [file for file, number in ((sys.stdout, 1), (sys.stderr, 2)) if file and attaching.copy_behind(number)]
    for file in [*redirected, *_outer_files]:
        with contextlib.suppress(ValueError):
            try:
                file.flush()
            except OSError as error:  # the other files still get their turn
                if not is_failed_call(error):
                    raise
                pending.fail(str(error.filename or file.name), error)


runtime.at_exit(runtime.FLUSH, _flush_open_files)
runtime.at_fork(_outer_files.clear)

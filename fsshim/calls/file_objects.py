"""io.open on a mount: the buffer and text layers over a handle, and their flush at exit."""

from __future__ import annotations

import _io
import contextlib
import io
import os
import sys
import weakref
from typing import Any, Callable

from ..base import report, runtime, system
from ..base.errors import is_failed_call, to_the_end
from ..copies import attaching, writing
from ..files import streams
from ..filesystem import descriptors, mounts, probe, supervision
from . import opening
from .handles import Handle, Stream, open_streams

_outer_files: weakref.WeakSet[Any] = weakref.WeakSet()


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
            open_streams[raw._number()] = raw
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
            return system.open(name, flags, 0o666) if descriptor is None else descriptor

    return open_descriptor


def _null(name: str, flags: int) -> int:
    return system.open(os.devnull, os.O_RDWR)


def flush_open_files() -> None:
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
                writing.fail(str(error.filename or file.name), error)


def after_fork_in_child() -> None:
    _outer_files.clear()

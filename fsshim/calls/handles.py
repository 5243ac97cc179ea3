"""File objects that write straight to the mount for as long as they can, and then move to a copy."""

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
from ..filesystem import descriptors, mounts, probe
from ..staging import attaching, pending, streams
from ..staging.copies import Copy
from ..staging.entries import STREAM, UPDATE
from . import opening

_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
_outer_files: weakref.WeakSet[Any] = weakref.WeakSet()


class Handle(io.FileIO):
    _target = ""
    _copy: Copy | None = None
    # Whether the next write may not simply follow the last.
    _displaced = False
    # Mountpoint ends the upload at fsync.
    _sealed = False
    # io asks for the descriptor while it builds the layers above, and that is no reason to make a copy.
    _is_built = False
    _lent = False
    # It started empty and was never synced, so the mount holds nothing that a spare would have to protect.
    _is_expendable = False
    _is_updating = False
    _abandoned = False

    def write(self, data: Any) -> int:
        if self._displaced or self._sealed or pending.failures:
            self._prepare_write()
        try:
            with streams.guards[super().fileno()]:
                written = super().write(data)
        except OSError as error:
            # rclone and Mountpoint end the upload when a duplicate is closed: by a child, or by numpy.
            has_ended = error.errno == errno.EBADF or (error.errno == errno.EIO and self._lent)
            if not has_ended or self._staged() or not self._size():
                raise
            self._stage(None)
            written = super().write(data)
        if runtime.process.exiting and self._staged():
            pending.sync(self._stage(STREAM))  # nothing later is sure to run
        return written

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset, whence) == (0, os.SEEK_CUR) or self._is_updating:
            return super().seek(offset, whence)
        self._displaced = True
        if self._staged():
            return super().seek(offset, whence)
        descriptor, size = super().fileno(), self._size()
        position = super().seek(*((size + offset, os.SEEK_SET) if whence == os.SEEK_END else (offset, whence)))
        # numpy writes from C and then seeks to where it stopped. If the mount shows no size, that is all we have.
        is_catching_up = self._lent and posix.fstat(descriptor).st_size == 0
        streams.ends[descriptor] = max(size, position) if is_catching_up else size
        return position

    def truncate(self, size: int | None = None) -> int:
        if self.writable():
            size = self.tell() if size is None else size
            if size == self._size():
                return size
            if size >= 0:
                with opening.updating(self._stage(None)):
                    return super().truncate(size)
        return super().truncate(size)

    def read(self, size: int | None = -1) -> bytes:
        self._prepare_read()
        return super().read(size)

    def readall(self) -> bytes:
        self._prepare_read()
        return super().readall()

    def readinto(self, buffer: Any) -> int | None:
        self._prepare_read()
        return super().readinto(buffer)

    def fileno(self) -> int:
        # C code takes a write-only descriptor for sequential output. With this one it may do anything.
        if self._is_built and not self._lent and not self.closed:
            if self.readable():
                opening.may_be_mapped(self._stage(STREAM if "a" not in self.mode else None), os.O_RDWR)
            self._lent = True
        return super().fileno()

    def close(self) -> None:
        if self.closed:
            return
        descriptor = super().fileno()
        _handles.pop(descriptor, None)
        streams.names.pop(descriptor, None)
        streams.ends.pop(descriptor, None)
        hooks = descriptors.close_hooks.pop(descriptor, set()) if self.closefd else set()
        try:
            with streams.guards[descriptor]:
                copy = self._staged()
                super().close()
            if copy:
                hooks = {hook for hook in hooks if getattr(hook, "func", None) is not pending.closed}
                if self._lent and self.mode == "ab+":
                    opening.check_rows(copy)
                pending.closed(copy, may_defer=True)
        except OSError as error:
            if self._abandoned:  # nobody is there to catch it
                pending.failures[self._target] = error
            raise
        finally:
            descriptors.run_close_hooks(hooks)

    def _dealloc_warn(self, source: object) -> None:
        self._abandoned = True
        super()._dealloc_warn(source)  # type: ignore[misc]

    def __del__(self) -> None:
        self._abandoned = True
        super().__del__()

    def _staged(self) -> Copy | None:
        """Another open, a rename or a read may have moved this descriptor onto a copy."""
        self._copy = self._copy or opening.copy_behind(super().fileno())
        return self._copy

    def _stage(self, access: str | None) -> Copy:
        descriptor = super().fileno()
        if not self._staged():
            attaching.take_over(mounts.descriptor_path(descriptor), access or STREAM, self._is_expendable)
        copy = self._staged()
        if copy is None:
            raise report.error(errno.ESTALE, "the file was deleted or replaced while it was being written", self.name)
        streams.names.pop(descriptor, None)
        if access:
            opening.escalate(copy, access)
        self._sealed = False
        return copy

    def _prepare_read(self) -> None:
        if self._copy is None and self.readable():
            self._stage(None)

    def _prepare_write(self) -> None:
        pending.raise_failure(self._target)
        if self._displaced and "a" not in self.mode and self.tell() != self._size():
            if not self._is_updating:
                self._stage(UPDATE)
                self._is_updating = True
        elif self._sealed:
            self._stage(None)
        self._displaced = False
        streams.ends.pop(super().fileno(), None)

    def _size(self) -> int:
        descriptor = super().fileno()
        return posix.fstat(descriptor).st_size if self._staged() else streams.written_size(descriptor)


def open_file(target: str | None, file: Any, mode: str, *options: Any) -> Any:
    """io.open for a real path, or for a descriptor on a copy. `options` are the rest of its arguments."""
    buffering, encoding, errors, newline, closefd, opener = options
    writes = isinstance(mode, str) and bool(set(mode) & set("wxa+"))
    supervised = writes and (not target or bool(opening.lacks(target)))
    by_name = opener is None and not isinstance(file, int)
    opener = _opener(str(target), supervised) if by_name else opener
    if not supervised:
        return _io.open(file, mode, buffering, encoding, errors, newline, closefd, opener)

    # Let io check the arguments and choose the layers, on a file where that has no effect.
    with _io.open("", mode, buffering, encoding, errors, newline, closefd or isinstance(file, int), _null) as model:
        raw_mode = "".join(letter for letter in mode if letter in "rwxa+")
        raw = Handle(file if isinstance(file, int) else os.fspath(file), raw_mode, closefd, opener)
        try:
            _adopt(raw, target, is_fresh=bool(set(mode) & set("wx")) and (opener is not None or "+" not in mode))
            outer = _layers(raw, model, buffering, newline)
        except BaseException:
            raw.close()
            raise
    raw._is_built, raw._is_expendable = True, bool(set(mode) & set("wx")) and not isinstance(file, int)
    _outer_files.add(outer)
    return outer


def is_readable(descriptor: int) -> bool:
    """A handle that may read has a write-only descriptor for as long as it streams."""
    handle = _handles.get(descriptor)
    return handle is not None and handle.readable()


def after_fsync(descriptor: int) -> None:
    handle = _handles.get(descriptor)
    if handle and not handle._staged():
        handle._is_expendable = False
        handle._sealed = bool(probe.missing(handle._target, "write-after-fsync"))


def _adopt(raw: Handle, target: str | None, is_fresh: bool) -> None:
    descriptor = io.FileIO.fileno(raw)
    if is_fresh and raw.closefd and descriptor in descriptors.close_hooks:
        opening.return_to_mount(descriptor)
    staged = attaching.target_of(mounts.descriptor_path(descriptor))
    raw._target = (staged[1] if staged else mounts.descriptor_path(descriptor)) or str(target)
    raw._displaced = not is_fresh
    _handles[descriptor] = raw
    if not staged:
        streams.names[descriptor] = raw._target


def _layers(raw: Handle, model: Any, buffering: int, newline: str | None) -> Any:
    buffered = getattr(model, "buffer", model)
    if type(buffered) is io.FileIO:
        return raw
    size = buffering if buffering > 1 else max(raw._blksize, io.DEFAULT_BUFFER_SIZE)  # type: ignore[attr-defined]
    outer = type(buffered)(raw, size)
    if model is not buffered:
        outer = io.TextIOWrapper(outer, model.encoding, model.errors, newline, model.line_buffering)
        outer.mode = model.mode  # type: ignore[misc]
    return outer


def _opener(target: str, supervised: bool) -> Callable[[Any, int], int]:
    def open_descriptor(name: Any, flags: int) -> int:
        with report.naming(name):
            descriptor = opening.open_descriptor(target, flags, 0o666, supervised)
        return posix.open(name, flags, 0o666) if descriptor is None else descriptor

    return open_descriptor


def _null(name: str, flags: int) -> int:
    return posix.open(os.devnull, os.O_RDWR)


def _flush_open_files() -> None:
    """Python flushes them only after the exit hooks, if at all."""
    # Standard output too, which may have been pointed at a copy.
    redirected = [file for file, number in ((sys.stdout, 1), (sys.stderr, 2)) if file and opening.copy_behind(number)]
    for file in [*redirected, *_outer_files]:
        with contextlib.suppress(ValueError):
            file.flush()


runtime.at_exit(runtime.FLUSH, _flush_open_files)
runtime.at_fork(_outer_files.clear)

"""PyTables, and through it pandas.to_hdf. It has no switch for HDF5's locking, so where that fails it gets a copy."""

from __future__ import annotations

import functools
import os
import re
import weakref
from typing import TYPE_CHECKING, Any

from ..base import late
from ..base.patcher import Patcher
from ..base.pathnames import basename
from ..filesystem.mounts import locate

if TYPE_CHECKING:
    from ..sessions import hdf5
else:
    hdf5 = late.Module("fsshim.sessions.hdf5")

_files: weakref.WeakKeyDictionary[Any, hdf5.OpenFile] = weakref.WeakKeyDictionary()
# Files in the middle of a flush or close, in which each leaf's own flush does not count.
_busy: weakref.WeakSet[Any] = weakref.WeakSet()


class _Handle:
    def __init__(self, file: Any) -> None:
        self._file: Any = weakref.ref(file)

    def is_open(self) -> bool:
        return bool(getattr(self._file(), "isopen", False))  # PyTables keeps every file until it is closed

    def flush(self) -> None:
        self._file().flush()

    def close(self) -> None:
        self._file().close()


def apply(tables: Any, patcher: Patcher) -> None:
    def init(wrapped: Any, file: Any, args: Any, kwargs: Any) -> None:
        if not args and "filename" in kwargs:
            args = [kwargs.pop("filename")]
        target = locate(args[0], for_locks=True) if args and not isinstance(args[0], int) else None
        if target is None:
            return wrapped(*args, **kwargs)
        try:
            _open(tables, target, wrapped, file, *args, **kwargs)
        except BlockingIOError as error:
            raise tables.HDF5ExtError(str(error), h5bt=False) from error

    patcher.wrap(tables.File, "__init__", init)
    patcher.wrap(tables.File, "flush", _flush)
    patcher.wrap(tables.Leaf, "flush", _flush_leaf)
    patcher.wrap(tables.File, "close", _close)


def _open(
    tables: Any, target: str, init: Any, file: Any, /, name: Any, mode: str = "r", *rest: Any, **more: Any
) -> None:
    options = {**vars(tables.parameters), **{key.upper(): value for key, value in more.items()}}
    is_in_memory = options["DRIVER"] == "H5FD_CORE" and not options["DRIVER_CORE_BACKING_STORE"]
    is_loaded = mode != "w" and not options["DRIVER_CORE_IMAGE"] and os.access(target, os.F_OK)
    if not late.load(hdf5) or mode not in ("r", "r+", "a", "w") or (is_in_memory and not is_loaded):
        return init(name, mode, *rest, **more)
    leaf = re.escape(basename(target))
    members = f"{leaf}.*" if options["DRIVER"] == "H5FD_SPLIT" else None

    def call(opened: hdf5.OpenFile) -> None:
        if opened.flock_fails and not opened.staged and (members or is_loaded):
            opened.staged = hdf5.Members(target, members or leaf)
        init(opened.local or name, "w" if opened.is_fresh else mode, *rest, **more)
        if not opened.is_native():
            opened.handles.append(_Handle(file))
            _files[file] = opened
            registry = tables.file._open_files  # which is indexed by name
            registry.remove(file)
            file.filename, file.mode = os.fspath(name), mode
            registry.add(file)

    hdf5.library("tables").open(target, name, hdf5.FLAGS[mode], call, version=tables.hdf5_version, members=members)


def _flush(wrapped: Any, file: Any, args: Any, kwargs: Any) -> None:
    _as_a_whole(wrapped, file, args, kwargs)
    if file in _files and file not in _busy:
        _files[file].flushed()


def _flush_leaf(wrapped: Any, leaf: Any, args: Any, kwargs: Any) -> None:
    """It flushes the whole file. PyTables calls it too, on the way to a close."""
    wrapped(*args, **kwargs)
    if _files and leaf._v_file in _files and leaf._v_file not in _busy:
        _files[leaf._v_file].flushed(is_minor=True)


def _close(wrapped: Any, file: Any, args: Any, kwargs: Any) -> None:
    call = functools.partial(_as_a_whole, wrapped, file, args, kwargs)
    _files[file].close(call) if file in _files else call()


def _as_a_whole(wrapped: Any, file: Any, args: Any, kwargs: Any) -> None:
    if file in _busy:
        return wrapped(*args, **kwargs)
    try:
        _busy.add(file)
        wrapped(*args, **kwargs)
    finally:
        _busy.discard(file)

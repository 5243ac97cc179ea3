"""PyTables, and through it pandas.to_hdf. It has no switch for HDF5's locking, so where that fails it gets a copy."""

from __future__ import annotations

import os
import re
import weakref
from typing import Any

from ..filesystem.mounts import locate
from ..patcher import Patcher

_files: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _Handle:
    def __init__(self, file: Any) -> None:
        self._file = file  # PyTables itself keeps every file until it is closed

    def is_open(self) -> bool:
        return bool(self._file.isopen)

    def close(self) -> None:
        self._file.close()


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
    from ..sessions import hdf5

    options = {**vars(tables.parameters), **{key.upper(): value for key, value in more.items()}}
    is_in_memory = options["DRIVER"] == "H5FD_CORE" and not options["DRIVER_CORE_BACKING_STORE"]
    is_loaded = mode != "w" and not options["DRIVER_CORE_IMAGE"] and os.access(target, os.F_OK)
    if mode not in ("r", "r+", "a", "w") or (is_in_memory and not is_loaded):
        return init(name, mode, *rest, **more)
    leaf = re.escape(os.path.basename(target))
    members = f"{leaf}.*" if options["DRIVER"] == "H5FD_SPLIT" else None
    library, version = hdf5.library("tables"), tables.hdf5_version
    with library.opening(target, name, hdf5.FLAGS[mode], version=version, members=members) as opened:
        if opened.flock_fails and not opened.staged and (members or is_loaded):
            opened.staged = hdf5.Members(target, members or leaf, writing=False)
        init(opened.staged.local if opened.staged else name, "w" if opened.is_fresh else mode, *rest, **more)
        opened.handles.append(_Handle(file))
    if not opened.is_native():
        _files[file] = opened
        registry = tables.file._open_files  # which is indexed by name
        registry.remove(file)
        file.filename, file.mode = os.fspath(name), mode
        registry.add(file)


def _flush(wrapped: Any, file: Any, args: Any, kwargs: Any) -> None:
    opened = _files.pop(file, None)  # so that each leaf's flush does not count
    try:
        wrapped(*args, **kwargs)
    finally:
        if opened:
            _files[file] = opened
    if opened:
        opened.flush()


def _flush_leaf(wrapped: Any, leaf: Any, args: Any, kwargs: Any) -> None:
    """It flushes the whole file. PyTables calls it too, on the way to a close."""
    wrapped(*args, **kwargs)
    if _files and leaf._v_file in _files:
        _files[leaf._v_file].flush(is_minor=True)


def _close(wrapped: Any, file: Any, args: Any, kwargs: Any) -> None:
    if file not in _files:
        return wrapped(*args, **kwargs)
    with _files.pop(file).closing():
        wrapped(*args, **kwargs)

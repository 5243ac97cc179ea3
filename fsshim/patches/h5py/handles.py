"""Following an open file: its name, its flushes, and the moment when HDF5 lets go of it."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any, Iterator

import h5py
from h5py import h5f, h5i
from h5py._hl.base import HLObject, phil

from ...fallbacks import native
from ...patcher import Patcher

library = native.Library(phil)
# By HDF5's own number for a file, which all its opens share and which is never used again.
_handles: weakref.WeakValueDictionary[Any, Handle] = weakref.WeakValueDictionary()


class Handle:
    """HDF5 keeps a file open for as long as anything in it is, even after the File object has gone."""

    def __init__(self, file: native.OpenFile, number: Any) -> None:
        self.file = file
        self.number = number
        # the name that HDF5 was given -> the caller's
        self.names: dict[bytes, bytes] = {}
        self.seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.token: Any = lambda: None

    def is_open(self) -> bool:
        return any(seen.valid for seen in self.seen.values()) or bool(self._identifiers())

    def close(self) -> None:
        for identifier in self._identifiers():
            if identifier.valid:
                h5py.File(identifier).close()

    def flush(self) -> None:
        self.file.flush(self._flushed)

    @contextlib.contextmanager
    def _flushed(self) -> Iterator[None]:
        with phil:
            self._flush_buffers()
            yield

    def _flush_buffers(self) -> None:
        for identifier in self._identifiers()[:1]:
            h5f.flush(identifier)

    def _identifiers(self) -> list[Any]:
        # Not datatypes: h5py holds hundreds that belong to no file.
        kinds = h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET | h5f.OBJ_ATTR
        return [found for found in h5f.get_obj_ids(types=kinds) if _number(found) == self.number]


class _Token:
    """Shared by the objects of one file, so that dropping the last of them publishes it at once."""

    def __init__(self, file: native.OpenFile) -> None:
        self._file = file

    def __del__(self) -> None:
        if self._file.key in library.files:
            library.collect(self._file)


def path_for(file: native.OpenFile, name: bytes) -> bytes:
    """What to open. Each spelling of a name gets a spelling of the copy's, by which `filename` tells them apart."""
    if not file.staged:
        return name
    known = {given: path for handle in _of(file) for path, given in handle.names.items()}
    return known.get(name) or b"/." * len(known) + os.fsencode(file.staged.local)


def add(file: native.OpenFile, file_id: Any, path: bytes, name: bytes) -> None:
    handle = _handles.get(file_id.fileno)
    if handle is None or handle.file is not file:
        handle = _handles[file_id.fileno] = Handle(file, file_id.fileno)
        file.handles.append(handle)
    handle.names[path] = name
    handle.seen[id(file_id)] = file_id


def find(identifier: Any) -> Handle | None:
    """The handle of the file that an identifier belongs to, if that file has a fallback."""
    return _handles.get(_number(identifier)) if library.files else None


def hook(patcher: Patcher) -> None:
    patcher.wrap(HLObject, "__init__", _init)
    patcher.wrap(h5py.File, "close", _close)
    patcher.wrap(h5py.File, "flush", _flush)
    if "flush" in vars(h5py.Dataset):
        patcher.wrap(h5py.Dataset, "flush", _flush)
    native_filename = h5py.File.filename.fget

    def filename(file: Any) -> Any:
        found, handle = native_filename(file), find(file.id)
        return os.fsdecode(handle.names.get(os.fsencode(found), found)) if handle else found

    patcher.set(h5py.File, "filename", property(filename, doc=h5py.File.filename.__doc__))


def _init(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    handle = find(instance._id)
    if handle:
        handle.seen[id(instance._id)] = instance._id
        # Set after the identifier, and so released after it.
        instance._fsshim_token = handle.token() or _Token(handle.file)
        handle.token = weakref.ref(instance._fsshim_token)


def _close(wrapped: Any, file: Any, args: Any, kwargs: Any) -> None:
    with phil:
        handle = find(file.id)
        try:
            wrapped(*args, **kwargs)
        except Exception:
            if handle and handle.file.writing:
                library.failed(handle.file)
            raise
        if handle and not library.closed(handle.file):
            _publish_snapshot(handle)


def _flush(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    with phil:
        wrapped(*args, **kwargs)
        handle = find(instance.id)
        if handle:
            _publish_snapshot(handle)


def _publish_snapshot(handle: Handle) -> None:
    if handle.file.staged and handle.file.writing:
        handle._flush_buffers()
        handle.flush()


def _of(file: native.OpenFile) -> list[Handle]:
    return [handle for handle in file.handles if isinstance(handle, Handle)]


def _number(identifier: Any) -> Any:
    try:
        if isinstance(identifier, h5py.h5a.AttrID):
            identifier = h5i.get_file_id(identifier)
        return identifier.fileno if identifier.valid else None
    except (ValueError, TypeError, RuntimeError, OSError):  # it is in no file
        return None

"""netCDF4, and through it xarray. It has no switch for HDF5's locking, but can read a file that is mapped."""

from __future__ import annotations

import functools
import io
import mmap
import os
import weakref
from typing import TYPE_CHECKING, Any

from ..base import late, system
from ..base.patcher import Alias, Patcher
from ..filesystem.mounts import locate

if TYPE_CHECKING:
    import ctypes

    from ..sessions import hdf5
else:
    ctypes = late.Module("ctypes")
    hdf5 = late.Module("fsshim.sessions.hdf5")

_PARAMETERS = "filename mode clobber format diskless persist keepweakref memory encoding parallel".split()
_METHODS = ("__init__", "sync", "close", "filepath")
# By id, since a subclass of Dataset need not be hashable.
_handles: weakref.WeakValueDictionary[int, _Handle] = weakref.WeakValueDictionary()


class _Handle:
    def __init__(self, dataset: Any, file: hdf5.OpenFile, name: str) -> None:
        self.dataset, self.file, self.name = weakref.ref(dataset), file, name

    def is_open(self) -> bool:
        dataset = self.dataset()
        # One that was dropped loses its references before it has finished closing.
        return bool(self.file.has_descriptor() if dataset is None else dataset.isopen())

    def flush(self) -> None:
        dataset = self.dataset()
        if dataset is not None:
            dataset.sync()

    def close(self) -> None:
        dataset = self.dataset()
        if dataset is not None:
            dataset.close()


def apply(netcdf4: Any, patcher: Patcher) -> None:
    base = netcdf4.Dataset
    try:
        base.close = vars(base)["close"]
    except TypeError:  # in most builds the class cannot be changed
        late.load(ctypes)
        members = {name: vars(base)[name] for name in (*_METHODS, "__doc__")}
        members.update(__module__=base.__module__, __slots__=())
        patcher.set(netcdf4, "Dataset", Alias("Dataset", (base,), members))
        # It must outlive its instances, which look up a method before they close their file at shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(netcdf4.Dataset))
    init = functools.partial(_init, netcdf4.__hdf5libversion__)
    wrappers: list[Any] = [init, _sync, _close, _filepath]
    for name, wrapper in zip(_METHODS, wrappers):
        patcher.wrap(netcdf4.Dataset, name, wrapper)


def _init(hdf5_version: str, wrapped: Any, dataset: Any, args: Any, kwargs: Any) -> None:
    name = args[0] if args else kwargs.get("filename")
    target = None if isinstance(name, int) else locate(name, for_locks=True)
    if not target or not late.load(hdf5):
        return wrapped(*args, **kwargs)
    given = {**dict(zip(_PARAMETERS, args)), **kwargs}
    mode = str(given.get("mode", "r")).replace("r+", "a")
    letter = "x" if mode[:1] == "w" and not given.get("clobber", True) else mode[:1]
    is_loaded = letter in ("r", "a") and os.access(target, os.F_OK)
    is_in_memory = given.get("memory") is not None or (
        given.get("diskless") and not (given.get("persist") or is_loaded)
    )
    is_parallel = given.get("parallel") or len(args) > len(_PARAMETERS)
    if mode not in ("r", "rs", "w", "ws", "a", "as", "x") or is_in_memory or is_parallel:
        return wrapped(*args, **kwargs)
    # The classic formats take no locks.
    signature = _signature(target) if is_loaded else ""
    locks = not (signature or str(given.get("format"))).startswith(("CDF", "NETCDF3"))
    version = hdf5_version if locks else None

    def call(file: hdf5.OpenFile) -> None:
        if file.local:
            given["filename"] = file.local
        if file.is_fresh:
            given.update(mode="w" + mode[1:], clobber=True)
        if file.flock_fails and signature and letter == "r":
            given.update(memory=_mapped(target), diskless=False)
        wrapped(**given)
        handle = _handles[id(dataset)] = _Handle(dataset, file, os.fsdecode(name))
        file.handles.append(handle)

    hdf5.library("netCDF4").open(target, name, hdf5.FLAGS[letter], call, lock=locks, version=version)


def _sync(wrapped: Any, dataset: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    file = _file_of(dataset)
    if file and file.is_listed():
        file.flushed()


def _close(wrapped: Any, dataset: Any, args: Any, kwargs: Any) -> Any:
    file, call = _file_of(dataset), functools.partial(wrapped, *args, **kwargs)
    if file and not dataset.isopen():
        file.close(tuple)  # an earlier close may have been interrupted before it had published
    return file.close(call) if file and dataset.isopen() else call()


def _filepath(wrapped: Any, dataset: Any, args: Any, kwargs: Any) -> Any:
    found = wrapped(*args, **kwargs)
    handles = [_handles[id(dataset)]] if _file_of(dataset) else list(_handles.values())  # a group has none
    return next((handle.name for handle in handles if handle.file.local == found), found)


def _file_of(dataset: Any) -> hdf5.OpenFile | None:
    handle = _handles.get(id(dataset))
    return handle.file if handle and handle.dataset() is dataset else None


def _signature(target: str) -> str:
    """Through the patched open, which sees a copy that is still pending."""
    try:
        with io.open(target, "rb", buffering=0) as file:  # noqa: UP020 - the builtin is gone at shutdown
            return file.read(3).decode("latin-1")
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        return ""


def _mapped(target: str) -> mmap.mmap:
    """A private mapping, which mounts without shared ones still allow. Pages are read as they are needed."""
    descriptor = system.open(target, os.O_RDONLY)
    try:
        return system.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    finally:
        system.close(descriptor)

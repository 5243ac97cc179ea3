"""Opening a file on a mount that may need a fallback."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from typing import Any, Iterator

from h5py import h5fd, h5p

from ...fallbacks import native
from ...patcher import Patcher
from . import handles, links

# h5py 2 takes None for "write if you can".
_MODES = {**native.FLAGS, "r+": native.UPDATE, "w-": native.FLAGS["x"], None: native.FLAGS["a"]}
_DRIVERS = [getattr(h5fd, name, None) for name in ("SEC2", "STDIO", "CORE", "DIRECT", "LOG", "FAMILY", "MULTI")]
_SWITCH = "HDF5_USE_FILE_LOCKING"

_hooked: list[Patcher] = []


def open_file(
    patcher: Patcher, target: str, make_fid: Any, name: bytes, mode: Any, block: Any, fapl: Any, *rest: Any, **more: Any
) -> Any:
    exists = os.access(target, os.F_OK)
    flags = _MODES.get(mode) if isinstance(mode, (str, type(None))) else None
    if mode is None and exists and not os.access(target, os.W_OK):
        mode, flags = "r", native.READ
    driver = fapl.get_driver()
    is_in_memory = driver == h5fd.CORE and not fapl.get_fapl_core()[1] and (not exists or mode in ("w", "w-", "x"))
    if flags is None or driver not in _DRIVERS or is_in_memory:
        return make_fid(name, mode, block, fapl, *rest, **more)
    # A SWMR reader is meant to run beside the writer, and HDF5's own marks in the file protect it.
    lock = not (more.get("swmr") and mode == "r") and (
        not hasattr(fapl, "get_file_locking") or fapl.get_file_locking()[0]
    )
    with handles.library.opening(target, os.fsdecode(name), flags, lock=lock, members=_members(driver, target)) as file:
        path = handles.path_for(file, name)
        with without_locking(fapl) if file.flock_fails() else contextlib.nullcontext():
            file_id = make_fid(path, "w" if file.is_fresh and mode else mode, block, fapl, *rest, **more)
        if file.is_native():
            return file_id
        handles.add(file, file_id, path, name)
    if patcher not in _hooked:  # not before, so that a job on healthy disks never pays for them
        _hooked[:] = [patcher]
        handles.hook(patcher)
        links.hook(patcher)
    return file_id


@contextlib.contextmanager
def without_locking(fapl: Any) -> Iterator[None]:
    """Turn HDF5's locking off for the files that the block opens with `fapl`."""
    if hasattr(fapl, "set_file_locking"):
        fapl.set_file_locking(False, ignore_when_disabled=False)
    elif hasattr(hdf5 := ctypes.PyDLL(h5p.__file__), "H5Pset_file_locking"):  # h5py before 3.5, on a newer HDF5
        hdf5.H5Pset_file_locking(ctypes.c_int64(fapl.id), False, False)
    else:  # an HDF5 without that property reads the variable at every open
        os.putenv(_SWITCH, "FALSE")
        try:
            yield
        finally:
            os.putenv(_SWITCH, os.environ[_SWITCH]) if _SWITCH in os.environ else os.unsetenv(_SWITCH)
        return
    yield


def _members(driver: int, target: str) -> str | None:
    """A pattern for the names that the family and split drivers make of the one they are given."""
    leaf = os.path.basename(target)
    if driver == h5fd.FAMILY:
        return r"\s*\d+".join(map(re.escape, re.split(r"%\d*[diu]", leaf)))
    return re.escape(leaf) + ".*" if driver == h5fd.MULTI else None

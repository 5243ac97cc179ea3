"""Opening a file on a mount that may need a fallback."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from h5py import h5fd

from ...fallbacks import hdf5
from ...patcher import Patcher
from . import handles, links, locking, virtual

# h5py 2 takes None for "write if you can".
_MODES = {**hdf5.FLAGS, "w-": hdf5.FLAGS["x"], None: hdf5.FLAGS["a"]}
# Those that keep the file under its name, and in one process.
_DRIVERS = [getattr(h5fd, name, None) for name in ("SEC2", "STDIO", "CORE", "DIRECT", "LOG", "FAMILY", "MULTI")]

_hooked: list[Patcher] = []


def open_file(patcher: Patcher, target: str, make_fid: Any, args: Any, kwargs: Any) -> Any:
    name, mode, user_block, fapl, *rest = args
    exists = os.access(target, os.F_OK)
    if mode is None and exists and not os.access(target, os.W_OK):
        mode = "r"
    flags = _MODES.get(mode) if isinstance(mode, (str, type(None))) else None
    driver = fapl.get_driver()
    is_in_memory = driver == h5fd.CORE and not fapl.get_fapl_core()[1] and (not exists or mode in ("w", "w-", "x"))
    if flags is None or driver not in _DRIVERS or is_in_memory:
        return make_fid(*args, **kwargs)

    # A SWMR reader is meant to run beside the writer, and HDF5's own marks in the file protect it.
    options = {"swmr": True} if kwargs.get("swmr") and mode == "r" else {}
    if locking.is_off(fapl):
        options["locking"] = False
    members = _members(driver, target)
    with handles.library.opening(target, os.fsdecode(name), flags, lock=not options, members=members) as file:
        path = handles.path_for(file, name)
        with contextlib.nullcontext() if file.plan.kernel else locking.turned_off(fapl):
            file_id = make_fid(path, "w" if file.is_fresh and mode else mode, user_block, fapl, *rest, **kwargs)
        if file.is_native():
            return file_id
        handles.add(file, file_id, path, name, options)
    if patcher not in _hooked:  # not before, so that a job on healthy disks never pays for them
        _hooked[:] = [patcher]
        for part in (handles, links, virtual):
            part.hook(patcher)
    return file_id


def _members(driver: int, target: str) -> str | None:
    """A pattern for the names that the family and split drivers make of the one they are given."""
    leaf = os.path.basename(target)
    if driver == h5fd.FAMILY:
        return r"\s*\d+".join(map(re.escape, re.split(r"%\d*[diu]", leaf)))
    return re.escape(leaf) + ".*" if driver == h5fd.MULTI else None

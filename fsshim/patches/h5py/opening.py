"""Opening a file on a mount that may need a fallback."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from h5py import h5f, h5fd, h5p

from ... import report
from ...filesystem import mounts
from ...patcher import Patcher
from ...sessions import hdf5
from . import handles, links, locking, virtual

_PARAMETERS = {"open": ("name", "flags", "fapl"), "create": ("name", "flags", "fcpl", "fapl")}
# Those that keep the file under its name, and in one process.
_DRIVERS = [getattr(h5fd, name, None) for name in ("SEC2", "STDIO", "CORE", "DIRECT", "LOG", "FAMILY", "MULTI")]

_hooked: list[Patcher] = []


def open_file(patcher: Patcher, target: str, function: str, native: Any, args: Any, kwargs: Any) -> Any:
    given = {**dict(zip(_PARAMETERS[function], args)), **kwargs}
    name, flags = given["name"], given.get("flags", h5f.ACC_RDWR if function == "open" else h5f.ACC_TRUNC)
    if function == "open":
        mode = "r+" if flags & h5f.ACC_RDWR else "r"
    else:
        mode = "w" if flags & h5f.ACC_TRUNC else "x"
    fapl = given["fapl"].copy() if given.get("fapl") else h5p.create(h5p.FILE_ACCESS)
    driver = fapl.get_driver()
    is_loaded = function == "open" and os.access(target, os.F_OK)
    if driver not in _DRIVERS or (driver == h5fd.CORE and not fapl.get_fapl_core()[1] and not is_loaded):
        return native(*args, **kwargs)

    # A SWMR reader is meant to run beside the writer, and HDF5's own marks in the file protect it.
    options: dict[str, Any] = {"swmr": True} if flags & getattr(h5f, "ACC_SWMR_READ", 0) else {}
    is_unlocked = locking.is_off(fapl)
    how = {"lock": not options and not is_unlocked, "members": _members(driver, target)}
    with handles.library.opening(target, os.fsdecode(name), hdf5.FLAGS[mode], **how) as file:
        given.update(name=handles.path_for(file, name), fapl=fapl)
        if file.is_fresh:
            given["flags"] = flags & ~h5f.ACC_EXCL | h5f.ACC_TRUNC
        with contextlib.nullcontext() if file.plan.kernel else locking.turned_off(fapl):
            file_id = native(**given)
        if file.is_native():
            return file_id
        if hasattr(fapl, "get_file_locking") and (is_unlocked or file.plan.kernel):
            options["locking"] = not is_unlocked and ("best-effort" if fapl.get_file_locking()[1] else True)
        handles.add(file, file_id, given["name"], name, options)
    if file.staged and "${ORIGIN}" in os.environ.get("HDF5_EXTFILE_PREFIX", ""):
        remark = "needs a real folder in HDF5_EXTFILE_PREFIX: raw files written to ${ORIGIN} will NOT be published"
        report.fallback(mounts.mount_of(target).point, "external storage", remark)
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

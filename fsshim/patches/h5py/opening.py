"""Opening a file on a mount that may need a fallback."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from typing import Any

from h5py import h5f, h5fd, h5p

from ...base import report, system
from ...base.errors import attempt, is_failed_call
from ...base.patcher import Patcher
from ...base.pathnames import basename
from ...filesystem import mounts
from ...sessions import hdf5
from . import handles, links, locking, virtual

_PARAMETERS = {"open": ("name", "flags", "fapl"), "create": ("name", "flags", "fcpl", "fapl")}
# Those that keep the file under its name, and in one process.
_DRIVERS = [getattr(h5fd, name, None) for name in ("SEC2", "STDIO", "CORE", "DIRECT", "LOG", "FAMILY", "MULTI")]

_hooked: list[Patcher] = []


class _IsLink(Exception):
    """The name that was placed by its folder alone is a link."""


def open_file(patcher: Patcher, target: mounts.Place, function: str, native: Any, args: Any, kwargs: Any) -> Any:
    given = {**dict(zip(_PARAMETERS[function], args)), **kwargs}
    flags = given.setdefault("flags", h5f.ACC_RDWR if function == "open" else h5f.ACC_TRUNC)
    if function == "open":
        mode = "r+" if flags & h5f.ACC_RDWR else "r"
    else:
        mode = "w" if flags & h5f.ACC_TRUNC else "x"
    fapl = given["fapl"] = given["fapl"].copy() if given.get("fapl") else h5p.create(h5p.FILE_ACCESS)
    driver = fapl.get_driver()
    is_in_memory = driver == h5fd.CORE and not fapl.get_fapl_core()[1]
    if driver not in _DRIVERS or (is_in_memory and not (function == "open" and system.access(target, os.F_OK))):
        return native(*args, **kwargs)
    if target.given and mode == "r" and driver == h5fd.SEC2:
        # Looking the name up costs requests, so a reader does that only if the open shows a need.
        try:
            return _open(patcher, target, mode, native, given)
        except _IsLink:
            pass
        except OSError as error:
            is_refused = is_failed_call(error) or type(error) is OSError
            if not is_refused or error.errno == errno.ENOENT or not attempt(system.readlink, target):
                raise
    exact = mounts.locate(given["name"], for_locks=True) if target.given else target
    return _open(patcher, exact, mode, native, given) if exact else native(*args, **kwargs)


def _open(patcher: Patcher, target: mounts.Place, mode: str, native: Any, given: dict[str, Any]) -> Any:
    name, flags, fapl = given["name"], given["flags"], given["fapl"]
    # A SWMR reader is meant to run beside the writer, and HDF5's own marks in the file protect it.
    options: dict[str, Any] = {"swmr": True} if flags & getattr(h5f, "ACC_SWMR_READ", 0) else {}
    is_unlocked = locking.is_off(fapl)

    def call(file: hdf5.OpenFile) -> Any:
        path, access = handles.path_for(file, name), fapl.copy()
        access_flags = flags & ~h5f.ACC_EXCL | h5f.ACC_TRUNC if file.is_fresh else flags
        with contextlib.nullcontext() if file.plan.kernel else locking.turned_off(access):
            file_id = native(**{**given, "name": path, "fapl": access, "flags": access_flags})
        try:
            if target.given and not file.staged and attempt(_path_of, file_id) not in (None, target):
                raise _IsLink
            if file.is_native():
                return file_id
            if patcher not in _hooked:  # not before, so that a job on healthy disks never pays for them
                for part in (handles, links, virtual):
                    part.hook(patcher)
                _hooked[:] = [patcher]
            if hasattr(fapl, "get_file_locking") and (is_unlocked or file.plan.kernel):
                options["locking"] = not is_unlocked and ("best-effort" if fapl.get_file_locking()[1] else True)
            handles.add(file, file_id, path, name, options)
            if file.staged and "${ORIGIN}" in os.environ.get("HDF5_EXTFILE_PREFIX", ""):
                remark = "needs a real folder in HDF5_EXTFILE_PREFIX: raw files in ${ORIGIN} will NOT be published"
                report.notice(mounts.label(target), "external storage", remark)
            return file_id
        except BaseException:
            del file_id  # or the traceback would keep the file open
            raise

    how = {"lock": not options and not is_unlocked, "members": _members(fapl.get_driver(), target)}
    return handles.library.open(target, os.fsdecode(name), hdf5.FLAGS[mode], call, **how)


def _path_of(file_id: Any) -> str:
    return mounts.descriptor_path(file_id.get_vfd_handle())


def _members(driver: int, target: str) -> str | None:
    """A pattern for the names that the family and split drivers make of the one they are given."""
    leaf = basename(target)
    if driver == h5fd.FAMILY:
        return r"\s*\d+".join(map(re.escape, re.split(r"%\d*[diu]", leaf)))
    return re.escape(leaf) + ".*" if driver == h5fd.MULTI else None

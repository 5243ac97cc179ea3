"""Virtual datasets. HDF5 opens their sources itself, and gives fill values for those it cannot, with no error.

From a staged file it would look beside the copy, and open them for writing. So the data goes through a twin: the
same mapping in a file of its own, which names each source where it really is and is opened only as far as needed.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from typing import Any, Iterator

import h5py
from h5py import h5d, h5f, h5p, h5s
from h5py._hl.base import phil

from ...base import report, system
from ...base.patcher import Patcher
from ...base.pathnames import dirname, join
from ...filesystem import host, scratch
from ...sessions import hdf5
from . import handles, locking


def hook(patcher: Patcher) -> None:
    for method, mode in {"__getitem__": "r", "read_direct": "r", "__setitem__": "r+", "write_direct": "r+"}.items():
        patcher.wrap(h5py.Dataset, method, functools.partial(_call, mode, vars(h5py.Dataset)[method]))
    native_shape = h5py.Dataset.shape

    def shape(dataset: Any) -> Any:
        handle = _if_virtual(dataset)
        if not handle or not _grows_with_its_sources(dataset):
            return native_shape.fget(dataset)
        with _usable(handle, dataset, "r") as usable:
            return native_shape.fget(usable)

    patcher.set(h5py.Dataset, "shape", property(shape, native_shape.fset, doc=native_shape.__doc__))


def _call(mode: str, original: Any, wrapped: Any, dataset: Any, args: Any, kwargs: Any) -> Any:
    handle = _if_virtual(dataset)
    if not handle or (mode == "r+" and dataset.file.mode != "r+"):
        return wrapped(*args, **kwargs)
    with _usable(handle, dataset, mode) as usable:
        return original(usable, *args, **kwargs)


def _if_virtual(dataset: Any) -> handles.Handle | None:
    handle = handles.of_object(dataset)
    if not handle or not dataset.id.valid or (handle.file.plan.kernel and not handle.file.staged):
        return None
    if "_fsshim_is_virtual" not in vars(dataset):
        dataset._fsshim_is_virtual = getattr(dataset, "is_virtual", False) and any(
            name != "." for name in _source_names(dataset.id.get_create_plist())
        )
    return handle if dataset._fsshim_is_virtual else None


@contextlib.contextmanager
def _usable(handle: handles.Handle, dataset: Any, mode: str) -> Iterator[Any]:
    with phil, contextlib.ExitStack() as stack:
        fapl = h5p.create(h5p.FILE_ACCESS)
        if not handle.file.plan.kernel or handle.options.get("locking") is False:
            stack.enter_context(locking.turned_off(fapl))
        elif handle.options.get("locking") is True:  # HDF5 shares an open file only between opens that agree
            fapl.set_file_locking(True, ignore_when_disabled=False)
        if not handle.file.plan.kernel:
            _require_unlocked_sources(handle, dataset)
        if not handle.file.staged:
            yield dataset
            return
        layout = _layout(handle, dataset, mode, stack)
        path = os.fsencode(join(scratch.folder("twins"), host.new_token()))
        try:
            with h5py.File(h5f.create(path, h5f.ACC_EXCL, fapl=fapl)) as twin:
                h5d.create(twin.id, b"twin", dataset.id.get_type().copy(), layout[0], dcpl=layout[1])
            twin = stack.enter_context(h5py.File(h5f.open(path, h5f.ACC_RDONLY if mode == "r" else h5f.ACC_RDWR, fapl)))
        finally:
            with contextlib.suppress(FileNotFoundError):
                system.unlink(path)
        usable = twin["twin"]
        if hasattr(dataset, "_local"):  # where h5py 2 keeps `with dataset.astype(...)`
            usable._local = dataset._local
        yield usable


def _require_unlocked_sources(handle: handles.Handle, dataset: Any) -> None:
    """Some versions of HDF5 lock the sources even if the file itself was opened without."""
    if locking.HAS_PROPERTY and not locking.is_off(dataset.file.id.get_access_plist()):
        if hdf5.flock_stops(handle.file.target, h5py.version.hdf5_version):
            advice = f"this HDF5 cannot read a virtual dataset without locks; set {hdf5.LOCKING_VARIABLE}=FALSE"
            raise report.error(errno.ENOLCK, f"{advice}, or upgrade h5py", handle.file.target)


def _layout(handle: handles.Handle, dataset: Any, mode: str, stack: contextlib.ExitStack) -> tuple[Any, Any]:
    """The dataset's extent and mapping, with its sources held open on `stack`."""
    old, new = dataset.id.get_create_plist(), h5p.create(h5p.DATASET_CREATE)
    names = _source_names(old)
    paths = {name: _open_source(handle, dataset, name, mode, stack) for name in set(names)}
    for index, name in enumerate(names):
        here = old.get_virtual_vspace(index)
        if here.get_select_type() != h5s.SEL_NONE:
            there = old.get_virtual_srcspace(index)
            if there.get_select_type() == h5s.SEL_ALL:  # its extent is not stored, and HDF5 takes the source's
                there = h5s.create_simple((here.get_select_npoints(),))
            new.set_virtual(here, paths[name], old.get_virtual_dsetname(index).encode(), there)
    if old.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        new.set_fill_value(dataset.fillvalue[None])
    return old.get_virtual_vspace(0), new


def _open_source(handle: handles.Handle, dataset: Any, name: str, mode: str, stack: contextlib.ExitStack) -> bytes:
    """What the twin calls a source. In these names "%b" stands for a number, and "%%" for itself."""
    if name == ".":
        return h5f.get_name(dataset.id).replace(b"%", b"%%")
    is_pattern = "%b" in name.replace("%%", "")
    if is_pattern and mode != "r":
        raise report.error(errno.ENOTSUP, "write to the numbered sources of this virtual dataset directly", name)
    prefix = os.environ.get("HDF5_VDS_PREFIX") or _own_prefix(handle, dataset)
    found = None if is_pattern else handle.search(name.replace("%%", "%"), prefix)
    if not found:
        return os.fsencode(join(handle.folder.replace("%", "%%"), name))
    return h5f.get_name(stack.enter_context(h5py.File(found, mode, **handle.options)).id).replace(b"%", b"%%")


def _own_prefix(handle: handles.Handle, dataset: Any) -> str:
    """The one that the dataset was opened with. HDF5 has already taken ${ORIGIN} for the copy's folder."""
    dapl = dataset.id.get_access_plist()
    prefix = os.fsdecode(dapl.get_virtual_prefix() or b"") if hasattr(dapl, "get_virtual_prefix") else ""
    return prefix.replace(dirname(os.fsdecode(h5f.get_name(dataset.id))), handle.folder)


def _source_names(dcpl: Any) -> list[str]:
    return [dcpl.get_virtual_filename(index) for index in range(dcpl.get_virtual_count())]


def _grows_with_its_sources(dataset: Any) -> bool:
    if "_fsshim_grows" not in vars(dataset):  # not from maxshape, which has HDF5 open them
        space = dataset.id.get_create_plist().get_virtual_vspace(0)
        dataset._fsshim_grows = h5s.UNLIMITED in space.get_simple_extent_dims(True)
    return dataset._fsshim_grows

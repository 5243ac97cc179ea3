"""HDF5's own locking, which each generation switches in another way."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any, Iterator

from h5py import h5p

from ...sessions.hdf5 import LOCKING_VARIABLE

# h5py before 3.5 does not wrap this property. Looking in its extension finds the HDF5 that it is linked to.
_hdf5 = ctypes.PyDLL(h5p.__file__)
HAS_PROPERTY = hasattr(_hdf5, "H5Pset_file_locking")
_hdf5.getenv.restype = ctypes.c_char_p
_VARIABLE = LOCKING_VARIABLE.encode()


def is_off(fapl: Any) -> bool:
    wanted = ctypes.c_int(not HAS_PROPERTY)
    if HAS_PROPERTY:
        _hdf5.H5Pget_file_locking(ctypes.c_int64(fapl.id), ctypes.byref(wanted), ctypes.byref(ctypes.c_int()))
    return not wanted.value


@contextlib.contextmanager
def turned_off(fapl: Any) -> Iterator[None]:
    """For the files that the block opens with `fapl`. The caller holds h5py's lock."""
    if HAS_PROPERTY:
        _hdf5.H5Pset_file_locking(ctypes.c_int64(fapl.id), False, False)
        yield
        return
    # An HDF5 without the property reads the variable at every open. os.environ keeps what the user asked for.
    before = _hdf5.getenv(_VARIABLE)
    os.putenv(_VARIABLE, b"FALSE")
    try:
        yield
    finally:
        os.unsetenv(_VARIABLE) if before is None else os.putenv(_VARIABLE, before)

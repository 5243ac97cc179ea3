"""h5py, and through it Keras. HDF5 locks and writes from C and fails late, so everything is decided at the open."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ...base import late
from ...base.patcher import Patcher
from ...filesystem.mounts import locate, locate_by_folder

if TYPE_CHECKING:
    from . import opening as _opening
else:
    _opening = late.Module("fsshim.patches.h5py.opening")


def apply(h5py: Any, patcher: Patcher) -> None:
    # In every version, File.__init__ comes down to these two, and some programs call them directly.
    for function in ("open", "create"):
        patcher.wrap(h5py.h5f, function, functools.partial(_call, patcher, function))


def _call(patcher: Patcher, function: str, wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("name")
    target = (locate_by_folder(name) or locate(name, for_locks=True)) if isinstance(name, bytes) else None
    if not target or not late.load(_opening):
        return wrapped(*args, **kwargs)
    return _opening.open_file(patcher, target, function, wrapped, args, kwargs)

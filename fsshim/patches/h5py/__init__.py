"""h5py, and through it Keras. HDF5 locks and writes from C and fails late, so everything is decided at the open."""

from __future__ import annotations

from ...filesystem.mounts import locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...patcher import Function, Patcher


def apply(h5py: Any, patcher: Patcher) -> None:
    # Every version's File.__init__ gives it the encoded name, the mode and the access properties.
    def make_fid(wrapped: Function, _: None, args: Any, kwargs: Any) -> Any:
        target = locate(args[0], for_locks=True) if len(args) > 3 else None
        if target is None:
            return wrapped(*args, **kwargs)
        from . import opening

        return opening.open_file(patcher, target, wrapped, args, kwargs)

    patcher.wrap(h5py._hl.files, "make_fid", make_fid)

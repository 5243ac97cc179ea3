"""mmap.mmap, and through it numpy.memmap, numpy.load and joblib.load."""

from __future__ import annotations

import errno

from ..base import settings
from ..base.errors import ignoring
from ..base.patcher import Alias, is_supervised
from ..filesystem.mounts import locate
from . import calls, calls_in_use, load_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..base.patcher import Patcher
    from ..copies.copy import Copy

_PARAMETERS = ("flags", "prot", "access", "offset")


def apply(module: Any, patcher: Patcher) -> None:
    original: Any = module.mmap

    class mmap(original, metaclass=Alias):  # type: ignore[misc]
        __doc__ = original.__doc__
        __module__, __qualname__, __slots__ = "mmap", "mmap", ()

        def __new__(cls, fileno: Any, length: Any, *args: Any, **options: Any) -> Any:
            given = {**dict(zip(_PARAMETERS, args)), **options}
            access, prot = given.get("access", module.ACCESS_DEFAULT), given.get("prot", module.PROT_WRITE)
            flags = given.get("flags")
            is_shared = access != module.ACCESS_COPY and not (
                isinstance(flags, int) and flags & 3 == module.MAP_PRIVATE
            )
            writes = is_shared and access != module.ACCESS_READ and isinstance(prot, int) and prot & module.PROT_WRITE
            is_file = type(fileno) is int and fileno >= 0
            copy = calls.mapping.before_mapping(fileno, bool(writes)) if is_file and calls_in_use() else None
            try:
                if is_shared and settings.current().assume and is_file and locate(fileno) and load_calls():
                    calls.mapping.refuse_if_assumed_missing(fileno)
                made = original.__new__(OnCopy if copy and cls is mmap else cls, fileno, length, *args, **options)
            except OSError as error:
                if error.errno == errno.EINTR:  # while it waited for a supervisor, so nothing was done
                    return mmap.__new__(cls, fileno, length, *args, **options)
                if copy or error.errno is None or not locate(fileno, for_locks=True) or not load_calls():
                    raise
                if writes:
                    if not calls.mapping.move_to_copy(error, fileno):
                        raise
                    return mmap.__new__(cls, fileno, length, *args, **options)
                if is_shared:
                    given.update(flags=module.MAP_PRIVATE, prot=module.PROT_READ, access=module.ACCESS_DEFAULT)
                made = calls.mapping.map_privately(error, fileno, lambda on: original.__new__(cls, on, length, **given))
                if made is None:
                    raise
            if type(made) is OnCopy:
                made._copy = copy
            return made

        if is_supervised():

            def flush(self, *args: Any) -> None:
                while True:
                    with ignoring(errno.EINTR):
                        return original.flush(self, *args)

        def __repr__(self) -> str:
            return original.__repr__(self).replace("<mmap ", "<mmap.mmap ", 1)

    class OnCopy(mmap):
        """It has a descriptor of its own, which it closes from C."""

        _copy: Copy | None = None

        def flush(self, *args: Any) -> None:
            super().flush(*args)
            if self._copy:
                calls.mapping.flushed(self._copy)

        def close(self) -> None:
            super().close()
            self._end(is_dropped=False)

        def __exit__(self, *_: object) -> None:
            self.close()

        def __del__(self) -> None:
            super().close()
            self._end(is_dropped=True)

        def _end(self, is_dropped: bool) -> None:
            copy, self._copy = self._copy, None
            if copy:
                calls.mapping.closed(copy, is_dropped)

    patcher.set(module, "mmap", mmap)

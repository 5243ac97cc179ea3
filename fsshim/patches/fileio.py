"""io.FileIO, which opens its file from C."""

from __future__ import annotations

import io
import os

from ..base.patcher import Alias
from ..filesystem.mounts import locate, locate_by_folder
from . import calls, calls_in_use, is_staged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..base.patcher import Patcher


def apply(module: Any, patcher: Patcher) -> None:
    original: Any = module.FileIO

    class FileIO(original, metaclass=Alias):  # type: ignore[misc]
        """Calling it gives what `open` would, which on a disk is the C class. The methods serve subclasses."""

        __module__, __qualname__, __slots__ = "io", "FileIO", ()

        def __new__(cls, *args: Any, **options: Any) -> Any:
            if cls is not FileIO or not (args or options):
                return original.__new__(cls)
            return _open(original, *args, **options)

        def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
            if opener is None and _is_on_a_mount(file, mode):
                opener = _open_descriptor
            original.__init__(self, file, mode, closefd, opener)

        def seek(self, position: int, whence: int = os.SEEK_SET, /) -> int:
            if not calls_in_use():
                return original.seek(self, position, whence)
            return calls.copying.seek(original.fileno(self), position, whence, lambda _, *to: original.seek(self, *to))

        def close(self) -> None:
            if calls_in_use() and not self.closed and self.closefd and calls.closing.is_followed(original.fileno(self)):
                return calls.closing.close(original.fileno(self), lambda: original.close(self))
            return original.close(self)

    FileIO.__doc__ = original.__doc__
    patcher.set(module, "FileIO", FileIO)


def _open(original: Any, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> Any:
    if not _is_on_a_mount(file, mode) and (opener is None or not _is_valid(mode)):
        return original(file, mode, closefd, opener)
    # The builtin is gone at shutdown.
    made: Any = io.open(file, mode.replace("b", "") + "b", 0, closefd=closefd, opener=opener)  # noqa: UP020
    if not isinstance(file, int):
        made.name = file  # `open` would turn a path into text
    return made


def _is_valid(mode: Any) -> bool:
    return isinstance(mode, str) and mode.replace("b", "").replace("+", "", 1) in ("r", "w", "x", "a")


def _is_on_a_mount(file: Any, mode: Any) -> bool:
    if not _is_valid(mode):
        return False
    writes = mode.replace("b", "") != "r"
    return bool(
        writes and (locate(file) or is_staged(file))
        if type(file) is int
        else locate_by_folder(file, None, True, writes)
    )


def _open_descriptor(name: Any, flags: int) -> int:
    return os.open(name, flags, 0o666)

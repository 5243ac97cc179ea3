"""open, io.open, os.open and os.close, and through them pathlib and tempfile."""

from __future__ import annotations

import os
import sys
from posix import lstat
from stat import S_IFLNK
from time import monotonic

from .. import calls, report
from ..calls import is_staged
from ..filesystem.mounts import EVERY_DEVICE, locate, ordinary_until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..patcher import Function, Patcher

# A write cannot rely on there being no other mount: one that is a moment old could store it wrongly.
_READING = ("r", "rb")


def apply(io: Any, patcher: Patcher) -> None:
    import builtins

    patcher.replace(io, "open", _open)
    patcher.set(builtins, "open", io.open)
    patcher.replace(os, "open", _os_open)
    patcher.replace(os, "close", _close)


def _open(original: Function) -> Function:
    def open(
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        # locate's usual case, spelled out: a call more would be a tenth of the cost of opening a local file.
        found = None
        try:
            is_ordinary = type(file) is not int and (
                (mode in _READING and ordinary_until[EVERY_DEVICE] > monotonic())
                or (ordinary_until[(found := lstat(file)).st_dev] > monotonic() and found.st_mode < S_IFLNK)
            )
        except (KeyError, OSError, TypeError, ValueError):
            is_ordinary = False
        if is_ordinary:
            return original(file, mode, buffering, encoding, errors, newline, closefd, opener)
        target = _locate_file(file, found=found)
        if not (calls.load() if target else type(file) is int and is_staged(file)):
            return original(file, mode, buffering, encoding, errors, newline, closefd, opener)
        return calls.handles.open_file(target, file, mode, buffering, encoding, errors, newline, closefd, opener)

    return open


def _os_open(original: Function) -> Function:
    def open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        target = None
        if type(path) is not int and isinstance(flags, int):
            target = _locate_file(path, dir_fd, not flags & (os.O_NOFOLLOW | os.O_EXCL))
        if target and calls.load():
            with report.naming(path):
                descriptor = calls.opening.open_descriptor(target, flags, mode)
            if descriptor is not None:
                return descriptor
        return original(path, flags, mode, dir_fd=dir_fd)

    return open


def _close(original: Function) -> Function:
    def close(fd: int) -> None:
        descriptors = sys.modules.get("fsshim.filesystem.descriptors")
        hooks = getattr(descriptors, "close_hooks", {}).pop(fd, None)
        try:
            original(fd)
        finally:
            if hooks:
                descriptors.run_close_hooks(hooks)  # type: ignore[union-attr]

    return close


def _locate_file(path: Any, dir_fd: int | None = None, follow: bool = True, found: Any = None) -> str | None:
    """A name that ends in a slash is never a file's, and the kernel says so."""
    target = locate(path, dir_fd, follow, found=found)
    return None if target and type(path) is not int and os.fsdecode(path).endswith("/") else target

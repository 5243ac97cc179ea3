"""open, and the file objects that it gives for writing on a mount.

Their errors come from C, so the outermost layer is swapped for a subclass. Python code between the layers would let a
signal handler's exception lose or repeat what was buffered.
"""

from __future__ import annotations

import _io
import os
import sys

from ...base import system
from ...base.patcher import as_called_from
from ...filesystem import mounts
from . import judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...base.patcher import Function, Patcher

# method -> the call that is blamed. Any of them can set off a write that was buffered.
_METHODS = {
    **dict.fromkeys(("write", "writelines", "flush", "seek", "close"), "write"),
    **dict.fromkeys(("read", "readline", "readlines", "readinto"), "read"),
    "truncate": "truncate",
}
_OPENING = {"w": os.O_TRUNC, "a": os.O_APPEND, "x": os.O_EXCL}
_FLAGS = {
    **{letter: os.O_WRONLY | flag for letter, flag in _OPENING.items()},
    **{f"{letter}+": os.O_RDWR | flag for letter, flag in {**_OPENING, "r": 0}.items()},
}
_MAY_WARN = getattr(sys.flags, "warn_default_encoding", False)


def apply(io: Any, patcher: Patcher) -> None:
    import builtins

    patcher.replace(io, "open", _open)
    if builtins.open is system.original(io, "open"):
        patcher.set(builtins, "open", io.open)
    else:
        patcher.replace(builtins, "open", _open)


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
        flags = _FLAGS.get(_letters(mode), os.O_RDONLY)
        is_raw = flags and buffering == 0 and "b" in mode and (encoding, errors, newline) == (None, None, None)
        native = as_called_from(1, original) if buffering == 1 or _MAY_WARN else original  # it may give a warning
        try:
            if is_raw and mounts.locate(file):
                opened = _RAW(file if type(file) is int else os.fspath(file), mode, closefd, opener)
            else:
                opened = native(file, mode, buffering, encoding, errors, newline, closefd, opener)
        except OSError as error:
            judge("open", error, file, flags)
            raise
        if flags and type(opened) in (_RAW, *_WATCHED) and (path := mounts.locate(opened.fileno())):
            opened = _rebuilt(opened, mode, newline)
            opened._fsshim_file = (path, flags)
        return opened

    return open


def _letters(mode: object) -> str:
    return mode.replace("b", "", 1).replace("t", "", 1) if type(mode) is str else ""


def _rebuilt(opened: Any, mode: str, newline: str | None) -> Any:
    if type(opened) is _RAW:
        return opened
    kind = _WATCHED[type(opened)]
    if type(opened) is not _io.TextIOWrapper:
        size = opened.__sizeof__() - type(opened).__basicsize__
        return kind(opened.detach(), size)
    encoding, errors, line_buffering = opened.encoding, opened.errors, opened.line_buffering
    made = kind(opened.detach(), encoding, errors, newline, line_buffering)
    made.mode = mode
    return made


def _watching(base: Any) -> Any:
    methods = {name: _watched(getattr(base, name), call) for name, call in _METHODS.items() if hasattr(base, name)}
    methods["__repr__"] = lambda self: base.__repr__(self).replace(f"<{base.__name__}", f"<_io.{base.__name__}", 1)
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__, "_fsshim_file": (None, 0)})


def _watched(method: Function, call: str) -> Function:
    def watched(self: Any, *args: Any, **options: Any) -> Any:
        try:
            return method(self, *args, **options)
        except OSError as error:
            if judge is not None:  # at shutdown, this module's names are gone
                judge(call, error, *self._fsshim_file)
            raise

    return watched


_RAW = _watching(_io.FileIO)
_WATCHED = {base: _watching(base) for base in (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)}

"""Libraries that reach their files from native code, and say what went wrong in their own exceptions."""

from __future__ import annotations

import os
import sys
from functools import partial, reduce

from ...filesystem import mounts
from . import judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...base.patcher import Function, Patcher

# module -> the functions that open, write or close a file
_FUNCTIONS = {
    "h5py": "File.__init__ File.flush File.close Group.create_dataset Dataset.__setitem__",
    "tables": "File.__init__ File.flush File.close",
    "soundfile": "SoundFile.__init__ SoundFile.close",
    "safetensors": "serialize_file",
}


def apply(module: Any, patcher: Patcher) -> None:
    library = module.__name__.partition(".")[0]
    if library == "sqlite3":
        _watch_sqlite(module, patcher)
    elif library == "tensorflow":
        _watch_errors(sys.modules["tensorflow.python.framework.errors_impl"].OpError, library, _path_in, patcher)
    elif library == "h5py":
        patcher.replace(sys, "unraisablehook", _watched_destructors)
    for name in _FUNCTIONS.get(library, "").split():
        *owners, function = name.split(".")
        patcher.wrap(reduce(getattr, owners, module), function, partial(_watched, library))


def _watched(library: str, wrapped: Function, instance: Any, args: Any, options: Any) -> Any:
    # A file that fails to close no longer knows its name.
    name = _name_of(instance) if wrapped.__name__ == "close" else None
    try:
        return wrapped(*args, **options)
    except Exception as error:
        if not hasattr(error, "_fsshim_judged"):  # one of these functions calls another
            vars(error)["_fsshim_judged"] = True
            given = [value for value in (*args, *options.values()) if isinstance(value, (str, bytes, os.PathLike))]
            is_opening = instance is None or wrapped.__name__ == "__init__"
            judge("library", error, next(iter(given), None) if is_opening else name or _name_of(instance), library)
        raise


def _watched_destructors(original: Function) -> Function:
    """HDF5 writes a dataset when its last reference goes, and may crash after an error there."""

    def hook(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, RuntimeError) and not sys.is_finalizing():
            name = str(unraisable.exc_value).partition("filename = '")[2].partition("', file desc")[0]
            judge("library", unraisable.exc_value, name or None, "h5py")
        original(unraisable)

    return hook


def _name_of(instance: Any) -> Any:
    try:
        return getattr(getattr(instance, "file", instance), "filename", None) or instance.name
    except (AttributeError, RuntimeError, ValueError):  # it is closed
        return None


def _watch_sqlite(module: Any, patcher: Patcher) -> None:
    """Its errors name no file, so they are put down to the last database that was opened on a mount."""
    last: list[Any] = [None]

    def noting(original: Function) -> Function:
        def connect(*args: Any, **options: Any) -> Any:
            name = args[0] if args else options.get("database")
            if isinstance(name, str) and name.startswith("file:"):
                from urllib.parse import unquote, urlsplit

                name = None if "mode=ro" in name else unquote(urlsplit(name).path)
            last[0] = name not in (":memory:", "") and mounts.locate(name, for_locks=True) or last[0]
            return original(*args, **options)

        return connect

    patcher.replace(module, "connect", noting)
    patcher.replace(module.dbapi2, "connect", noting)
    _watch_errors(module.OperationalError, "sqlite3", lambda _: last[0], patcher)


def _watch_errors(kind: Any, library: str, path_of: Function, patcher: Patcher) -> None:
    """Methods that are written in C cannot be wrapped, but the making of their exception can."""
    original = kind.__init__

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **options)
        judge("library", self, path_of(self), library)

    if "__init__" not in vars(kind):
        kind.__init__ = original
    patcher.set(kind, "__init__", __init__)


def _path_in(error: Any) -> str | None:
    words = [word.strip("'\";:,") for word in str(error.message).split()]
    return next((word for word in words if "/" in word and mounts.locate(word)), None)

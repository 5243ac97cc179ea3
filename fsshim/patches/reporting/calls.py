"""Functions of os, fcntl and mmap."""

from __future__ import annotations

import os
from functools import partial

from ...base import system
from ...base.errors import attempt
from ...base.patcher import Alias
from . import judge, note_sync

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...base.patcher import Function, Patcher

# (call, functions, position and keyword of the argument that names the file, keyword of its folder's descriptor)
_OS = (
    ("open", "open", 0, "path", "dir_fd"),
    ("write", "write pwrite writev pwritev", 0, "", ""),
    ("read", "read pread", 0, "", ""),
    ("truncate", "truncate ftruncate posix_fallocate", 0, "path", ""),
    ("rename", "rename replace", 0, "src", "src_dir_fd"),
    ("chmod", "chmod fchmod", 0, "path", "dir_fd"),
    ("chown", "chown fchown lchown", 0, "path", "dir_fd"),
    ("utime", "utime", 0, "path", "dir_fd"),
    ("xattr", "setxattr", 0, "path", ""),
    ("fsync", "fsync fdatasync", 0, "fd", ""),
    ("hard-link", "link", 1, "dst", "dst_dir_fd"),
    ("symlink", "symlink", 1, "dst", "dir_fd"),
    ("fifo", "mkfifo", 0, "path", "dir_fd"),
    ("sendfile", "sendfile", 0, "out_fd", ""),
)
_F_GETFL = 3
_FCNTL = (("flock", "flock", 0, "", ""), ("fcntl", "lockf fcntl", 0, "", ""))


def apply(module: Any, patcher: Patcher) -> None:
    if module.__name__ == "mmap":
        return patcher.set(module, "mmap", _watched_mmap(module.mmap))
    for call, names, position, keyword, folder in _OS if module is os else _FCNTL:
        for name in names.split():
            patcher.replace(module, name, partial(_watched, call, position, keyword, folder))
    if module is os:
        patcher.replace(os, "fsync", _noting_syncs)


def _watched(call: str, position: int, keyword: str, folder: str, original: Function) -> Function:
    def watched(*args: Any, **options: Any) -> Any:
        try:
            return original(*args, **options)
        except OSError as error:
            file = _descriptor_of(args[position] if len(args) > position else options.get(keyword))
            judge(call, error, file, _detail(call, file, args, options), dir_fd=options.get(folder))
            raise

    return watched


def _detail(call: str, file: Any, args: Any, options: Any) -> Any:
    """Whether the target of a rename exists, or else the flags that the file is opened with."""
    if call == "open":
        return args[1] if args[1:] else options["flags"]
    if call == "rename":
        return system.access(args[1] if args[1:] else options["dst"], os.F_OK, dir_fd=options.get("dst_dir_fd"))
    return type(file) is int and attempt(system.fcntl, file, _F_GETFL) or 0


def _descriptor_of(file: Any) -> Any:
    return file.fileno() if hasattr(file, "fileno") else file


def _noting_syncs(original: Function) -> Function:
    def fsync(fd: Any) -> None:
        original(fd)
        note_sync(_descriptor_of(fd))

    return fsync


def _watched_mmap(original: Any) -> type:
    class mmap(original, metaclass=Alias):  # type: ignore[misc]
        __doc__ = original.__doc__
        __module__, __qualname__, __slots__ = "mmap", "mmap", ()

        def __new__(cls, fileno: Any, *args: Any, **options: Any) -> Any:
            try:
                return original.__new__(original if cls is mmap else cls, fileno, *args, **options)
            except OSError as error:
                judge("mmap", error, fileno)
                raise

    return mmap

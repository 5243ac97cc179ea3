"""The rest of os that names files, and through it pathlib, shutil and glob."""

from __future__ import annotations

import os
import posix
from time import monotonic

from .. import calls, report
from ..calls import descriptor_of, is_staged
from ..filesystem import mounts
from ..filesystem.mounts import locate, ordinary_until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..patcher import Function, Patcher


def apply(module: Any, patcher: Patcher) -> None:
    for make, names in (
        (_rename, "rename replace"),
        (_link, "link"),
        (_symlink, "symlink"),
        (_remove, "unlink remove rmdir"),
        (_make_folder, "mkdir"),
        (_stat, "stat lstat"),
        (_list, "listdir scandir"),
        (_change, "chmod fchmod utime setxattr removexattr"),
        (_list_attributes, "listxattr"),
        (_sync, "fsync fdatasync"),
        (_truncate, "truncate ftruncate"),
    ):
        for name in names.split():
            patcher.replace(module, name, make)


def _rename(original: Function) -> Function:
    def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        def native() -> None:
            original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

        source, target = _name(src, src_dir_fd), _name(dst, dst_dir_fd)
        if not source or not target:
            return native()
        with report.naming(src, dst):
            calls.renaming.rename(source, target, native)

    return rename


def _link(original: Function) -> Function:
    def link(src: Any, dst: Any, **options: Any) -> None:
        name, source = _name(dst, options.get("dst_dir_fd")), _name(src, options.get("src_dir_fd"))
        if not name or not source:
            return original(src, dst, **options)
        with report.naming(src, dst):
            calls.links.link("hard-link", source, name, lambda: original(src, dst, **options))

    return link


def _symlink(original: Function) -> Function:
    def symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        def native() -> None:
            original(src, dst, target_is_directory, dir_fd=dir_fd)

        name = _name(dst, dir_fd)
        if not name:
            return native()
        with report.naming(src, dst):
            calls.links.link("symlink", os.path.join(os.path.dirname(name), os.fsdecode(src)), name, native)

    return symlink


def _remove(original: Function) -> Function:
    def remove(path: Any, *, dir_fd: int | None = None) -> None:
        target = _name(path, dir_fd)
        if not target:
            return original(path, dir_fd=dir_fd)
        action = calls.view.rmdir if original.__name__ == "rmdir" else calls.view.unlink
        action(target, lambda: original(path, dir_fd=dir_fd))

    return remove


def _make_folder(original: Function) -> Function:
    def mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        try:
            return original(path, mode, dir_fd=dir_fd)
        except FileExistsError:  # it may be the source of a move that was interrupted
            target = _name(path, dir_fd)
            if not target or not calls.view.settle_quietly(target):
                raise
        original(path, mode, dir_fd=dir_fd)

    return mkdir


def _stat(original: Function) -> Function:
    follows = original.__name__ == "stat"

    def stat(path: Any, **options: Any) -> os.stat_result:
        # The answer names its device, so on a local disk nothing is asked twice.
        try:
            found = original(path, **options)
            if ordinary_until.get(found.st_dev, 0.0) > monotonic() or type(path) is int:
                return found
            target = locate(path, options.get("dir_fd"), options.get("follow_symlinks", follows))
            if not target or not calls.load():
                return found
        except FileNotFoundError:
            found, target = None, locate(path, options.get("dir_fd"), options.get("follow_symlinks", follows))
            if not target or not calls.load():
                raise
        return calls.view.stat(target, lambda: original(path, **options), found)

    return stat


def _list(original: Function) -> Function:
    def list_folder(path: Any = None) -> Any:
        folder = locate("." if path is None else path)
        if not folder or not calls.load():
            return original(path)
        action = calls.view.listdir if original.__name__ == "listdir" else calls.view.Listing
        return action(folder, lambda: original(path))

    return list_folder


def _change(original: Function) -> Function:
    capability = "xattr" if "xattr" in original.__name__ else original.__name__.lstrip("f")
    first = "fd" if original.__name__ == "fchmod" else "path"

    def change(*args: Any, **options: Any) -> None:
        file = args[0] if args else options.get(first)
        target = _file(file, options.get("dir_fd"), options.get("follow_symlinks", True))
        if not target:
            return original(*args, **options)

        def on(path: str | None) -> None:
            if path is None or type(file) is not int:
                return original(*args, **options)
            rest = {name: value for name, value in options.items() if name != first}
            (posix.chmod if first == "fd" else original)(path, *args[1:], **rest)

        gives_times = any((*args[1:], options.get("times"), options.get("ns")))
        calls.metadata.change(capability, target, on, is_touch=not gives_times)

    return change


def _list_attributes(original: Function) -> Function:
    def listxattr(path: Any = None, *, follow_symlinks: bool = True) -> list[str]:
        target = _file("." if path is None else path, None, follow_symlinks)
        if not target:
            return original(path, follow_symlinks=follow_symlinks)
        return (
            calls.metadata.unless_unsupported("xattr", target, lambda: original(path, follow_symlinks=follow_symlinks))
            or []
        )

    return listxattr


def _sync(original: Function) -> Function:
    def fsync(fd: Any) -> None:
        descriptor = descriptor_of(fd)
        target = _file(descriptor)
        if not target:
            return original(fd)
        calls.metadata.fsync(descriptor, target, lambda: original(descriptor))

    return fsync


def _truncate(original: Function) -> Function:
    def truncate(path: Any, length: int) -> None:
        target = _file(path)
        if not target or not isinstance(length, int):
            return original(path, length)
        calls.metadata.truncate(path if type(path) is int else None, target, length, lambda: original(path, length))

    return truncate


def _name(path: Any, dir_fd: int | None) -> str | None:
    """A directory entry itself. One that ends in a slash or a dot has rules of its own, left to the kernel."""
    target = None if type(path) is int else locate(path, dir_fd, follow=False)
    if not target or not calls.load():
        return None
    name = os.fsdecode(path)
    if name.rstrip("/").rpartition("/")[2] in (".", "..") or (name.endswith("/") and os.path.isfile(target)):
        return None
    return target


def _file(file: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
    """A path or a descriptor, which may be on a copy."""
    if type(file) is int and is_staged(file):
        staged = calls.attaching.target_of(mounts.descriptor_path(file))
        return staged[1] if staged else None
    target = locate(file, dir_fd, follow)
    return target if target and calls.load() else None

"""The rest of os that names files, and through it pathlib, shutil and glob. Here are the calls that change names."""

from __future__ import annotations

import os

from ...base import report, system
from ...filesystem import mounts
from ...filesystem.mounts import locate, locate_by_folder
from .. import calls, load_calls
from . import looking, metadata

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...base.patcher import Function, Patcher


def apply(module: Any, patcher: Patcher) -> None:
    if os.environ.get("FSSHIM_NATIVE"):
        from . import restarting

        restarting.apply(module, patcher)
    for make, names in (
        (_rename, "rename replace"),
        (_link, "link"),
        (_symlink, "symlink"),
        (_unlink, "unlink remove"),
        (_remove_folder, "rmdir"),
        (_make_folder, "mkdir"),
        (_make_fifo, "mkfifo"),
        (_enter, "chdir"),
        (looking.stat, "stat lstat"),
        (looking.access, "access"),
        (looking.listdir, "listdir"),
        (looking.scandir, "scandir"),
        (metadata.change, "chmod fchmod chown fchown lchown utime setxattr removexattr"),
        (metadata.list_attributes, "listxattr"),
        (metadata.sync, "fsync fdatasync"),
        (metadata.truncate, "truncate ftruncate"),
    ):
        for name in names.split():
            patcher.replace(module, name, make)


def _rename(original: Function) -> Function:
    def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        def native() -> None:
            original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

        source = _entry(src, src_dir_fd)
        if source and (target := _entry(dst, dst_dir_fd)):
            with report.naming(src, dst):
                calls.renaming.rename(source, target, native)
        else:
            native()
        mounts.forget_name(dst)

    return rename


def _link(original: Function) -> Function:
    def link(src: Any, dst: Any, **options: Any) -> None:
        name = _entry(dst, options.get("dst_dir_fd"))
        if not name or not (source := _entry(src, options.get("src_dir_fd"))):
            return original(src, dst, **options)
        with report.naming(src, dst):
            calls.links.link("hard-link", source, name, lambda: original(src, dst, **options))

    return link


def _symlink(original: Function) -> Function:
    def symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        def native() -> None:
            original(src, dst, target_is_directory, dir_fd=dir_fd)

        name = _entry(dst, dir_fd)
        if name:
            with report.naming(src, dst):
                calls.links.link("symlink", os.fsdecode(src), name, native)
        else:
            native()
        mounts.forget_name(dst)

    return symlink


def _unlink(original: Function) -> Function:
    def unlink(path: Any, *, dir_fd: int | None = None) -> None:
        target = _entry(path, dir_fd)
        if not target:
            return original(path, dir_fd=dir_fd)
        calls.removing.unlink(target, lambda: original(path, dir_fd=dir_fd))

    return unlink


def _remove_folder(original: Function) -> Function:
    def rmdir(path: Any, *, dir_fd: int | None = None) -> None:
        target = _entry(path, dir_fd)
        if not target:
            return original(path, dir_fd=dir_fd)
        with report.naming(path):
            calls.removing.rmdir(target, lambda: original(path, dir_fd=dir_fd))

    return rmdir


def _make_folder(original: Function) -> Function:
    def mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        try:
            return original(path, mode, dir_fd=dir_fd)
        except FileExistsError:
            target = _entry(path, dir_fd)
            if not target or not calls.removing.clear_interrupted_move(target):
                raise
        except FileNotFoundError:
            target = _entry(path, dir_fd)
            if not target or not calls.looking.may_exist_after_all(target):
                raise
        original(path, mode, dir_fd=dir_fd)

    return mkdir


def _make_fifo(original: Function) -> Function:
    def mkfifo(path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        try:
            original(path, mode, dir_fd=dir_fd)
        except OSError as error:
            target = _entry(path, dir_fd) if error.errno else None
            if not target or not calls.endpoints.make_fifo(target, error, mode):
                raise

    return mkfifo


def _enter(original: Function) -> Function:
    def chdir(path: Any) -> None:
        try:
            return original(path)
        except FileNotFoundError:
            target = _entry(path, None)
            if not target or not calls.looking.may_exist_after_all(target):
                raise
        original(path)

    return chdir


def _entry(path: Any, dir_fd: int | None) -> str | None:
    """A name in a folder, and not what it leads to. A last slash or dot has rules of its own, left to the kernel."""
    target = None if type(path) is int else locate_by_folder(path, dir_fd, follow=False)
    if not target or not load_calls():
        return None
    name = os.fsdecode(path)
    if name.rstrip("/").rpartition("/")[2] in (".", ".."):
        return None
    if name.endswith("/"):
        target = locate(name.rstrip("/"), dir_fd, follow=False)
        return target if target and (mounts.is_folder(target) or not system.access(target, os.F_OK)) else None
    return target

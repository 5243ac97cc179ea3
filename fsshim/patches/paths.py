"""The rest of os that names files, and through it pathlib, shutil and glob."""

from __future__ import annotations

import os

from ..base import report, system
from ..base.errors import attempt
from ..base.system import now
from ..filesystem import mounts
from ..filesystem.mounts import EVERY_DEVICE, locate, locate_by_folder, ordinary_until
from . import calls_in_use, descriptor_of, load_calls, load_calls_to_read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..base.patcher import Function, Patcher


def apply(module: Any, patcher: Patcher) -> None:
    for make, names in (
        (_rename, "rename replace"),
        (_link, "link"),
        (_symlink, "symlink"),
        (_remove, "unlink remove rmdir"),
        (_make_folder, "mkdir"),
        (_make_fifo, "mkfifo"),
        (_stat, "stat lstat"),
        (_access, "access"),
        (_enter, "chdir"),
        (_list, "listdir scandir"),
        (_change, "chmod fchmod chown fchown lchown utime setxattr removexattr"),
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

        source = _entry(src, src_dir_fd)
        target = source and _entry(dst, dst_dir_fd)
        if target:
            with report.naming(src, dst):
                load_calls().renaming.rename(source, target, native)
        else:
            native()
        mounts.forget_name(dst)

    return rename


def _link(original: Function) -> Function:
    def link(src: Any, dst: Any, **options: Any) -> None:
        name = _entry(dst, options.get("dst_dir_fd"))
        source = name and _entry(src, options.get("src_dir_fd"))
        if not source:
            return original(src, dst, **options)
        with report.naming(src, dst):
            load_calls().links.link("hard-link", source, name, lambda: original(src, dst, **options))

    return link


def _symlink(original: Function) -> Function:
    def symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        def native() -> None:
            original(src, dst, target_is_directory, dir_fd=dir_fd)

        name = _entry(dst, dir_fd)
        if name:
            with report.naming(src, dst):
                load_calls().links.link("symlink", os.fsdecode(src), name, native)
        else:
            native()
        mounts.forget_name(dst)

    return symlink


def _remove(original: Function) -> Function:
    def remove(path: Any, *, dir_fd: int | None = None) -> None:
        target = _entry(path, dir_fd)
        if not target:
            return original(path, dir_fd=dir_fd)
        removing = load_calls().removing
        (removing.rmdir if original.__name__ == "rmdir" else removing.unlink)(
            target, lambda: original(path, dir_fd=dir_fd)
        )

    return remove


def _make_folder(original: Function) -> Function:
    def mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        try:
            return original(path, mode, dir_fd=dir_fd)
        except FileExistsError:
            target = _entry(path, dir_fd)
            if not target or not load_calls().removing.clear_interrupted_move(target):
                raise
        except FileNotFoundError:
            target = _entry(path, dir_fd)
            if not target or not load_calls().looking.may_exist_after_all(target):
                raise
        original(path, mode, dir_fd=dir_fd)

    return mkdir


def _make_fifo(original: Function) -> Function:
    def mkfifo(path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        try:
            original(path, mode, dir_fd=dir_fd)
        except OSError as error:
            target = error.errno and _entry(path, dir_fd)
            if not target or not load_calls().endpoints.make_fifo(target, error, mode):
                raise

    return mkfifo


def _stat(original: Function) -> Function:
    known = {"dir_fd", "follow_symlinks"} if original.__name__ == "stat" else {"dir_fd"}
    on_disk = _past_the_supervisor(original) if os.environ.get("FSSHIM_NATIVE") else original

    def stat(path: Any, **options: Any) -> os.stat_result:
        if ordinary_until[EVERY_DEVICE] > now() or type(path) is int or (options and options.keys() - known):
            return on_disk(path, **options)
        dir_fd, follow = options.get("dir_fd"), options.get("follow_symlinks", len(known) > 1)
        target = locate_by_folder(path, dir_fd, follow=False)
        if not target:  # unless it is a link to a mount, which the answer's device tells
            try:
                found = on_disk(path, **options)
                if ordinary_until.get(found.st_dev, 0.0) > now() or not (
                    target := locate_by_folder(path, dir_fd, follow)
                ):
                    return found
            except FileNotFoundError:
                if not (target := locate_by_folder(path, dir_fd, follow)):
                    raise
        calls = load_calls_to_read()
        if not calls:
            return original(path, **options)
        target.given = path, dir_fd
        return calls.looking.stat(target, follow)

    return stat


def _access(original: Function) -> Function:
    def access(path: Any, mode: int, **options: Any) -> bool:
        if original(path, mode, **options):
            return True
        target = ordinary_until[EVERY_DEVICE] < now() and locate_by_folder(path, options.get("dir_fd"), follow=False)
        calls = target and load_calls_to_read()
        return bool(calls and calls.looking.may_exist_after_all(target) and original(path, mode, **options))

    return access


def _past_the_supervisor(original: Function) -> Function:
    """Importing torch makes 16,000 of these calls. Three that are not trapped are much quicker than one that is."""
    flags = os.O_PATH | (os.O_NOFOLLOW if original.__name__ == "lstat" else 0)

    def stat(path: Any, **options: Any) -> os.stat_result:
        descriptor = (
            attempt(system.open, path, flags) if type(path) is str and not options and "\0" not in path else None
        )
        if descriptor is not None:
            try:
                found = system.fstat(descriptor)
            finally:
                system.close(descriptor)
            if ordinary_until.get(found.st_dev, 0.0) > now():
                return found
        return original(path, **options)

    return stat


def _enter(original: Function) -> Function:
    def chdir(path: Any) -> None:
        try:
            return original(path)
        except FileNotFoundError:
            target = _entry(path, None)
            if not target or not load_calls().looking.may_exist_after_all(target):
                raise
        original(path)

    return chdir


def _list(original: Function) -> Function:
    def list_folder(path: Any = None) -> Any:
        if path is None or type(path) is int:
            folder = locate_by_folder(".", path, follow=False)
        else:
            folder = (
                isinstance(path, (str, bytes, os.PathLike))
                and locate_by_folder(os.fsdecode(path) + "/", follow=False)
                or None
            )
        calls = folder and load_calls_to_read()
        if not calls:
            return original(path)
        action = calls.looking.listdir if original.__name__ == "listdir" else calls.looking.Listing
        return action(folder, lambda: original(path))

    return list_folder


def _change(original: Function) -> Function:
    name = original.__name__
    capability = "xattr" if "xattr" in name else name.lstrip("fl")
    first = "fd" if name[0] == "f" else "path"
    details = {"chown": ("uid", "gid"), "xattr": ("attribute",)}.get(capability, ())

    def change(*args: Any, **options: Any) -> None:
        file = args[0] if args else options.get(first)
        dir_fd, follow = options.get("dir_fd"), options.get("follow_symlinks", name != "lchown")
        target = _file(file, dir_fd, follow)
        if not target and not details:
            return original(*args, **options)
        what = [*args[1:], *(options[key] for key in details if key in options)][: len(details)]
        if not target:
            try:
                return original(*args, **options)
            except OSError as error:  # a cluster filesystem is passed over until now
                target = locate(file, dir_fd, follow, for_locks=True) if error.errno else None
                if (
                    not target
                    or not load_calls()
                    or not load_calls().metadata.is_skipped(error, capability, target, what)
                ):
                    raise
                return None

        def on(path: str | None) -> None:
            if path is None or type(file) is not int:
                return original(*args, **options)
            rest = {key: value for key, value in options.items() if key != first}
            (getattr(system, capability) if first == "fd" else original)(path, *args[1:], **rest)

        gives_times = any((*args[1:], options.get("times"), options.get("ns")))
        load_calls().metadata.change(capability, target, on, not gives_times, what, follow)

    return change


def _list_attributes(original: Function) -> Function:
    def listxattr(path: Any = None, *, follow_symlinks: bool = True) -> list[str]:
        def native() -> list[str]:
            return original(path, follow_symlinks=follow_symlinks)

        target = _file("." if path is None else path, None, follow_symlinks)
        return (load_calls().metadata.unless_unsupported("xattr", target, native) or []) if target else native()

    return listxattr


def _sync(original: Function) -> Function:
    def fsync(fd: Any) -> None:
        descriptor = descriptor_of(fd)
        target = _file(descriptor) if type(descriptor) is int else None
        if not target:
            return original(fd)
        load_calls().metadata.fsync(descriptor, target, lambda: original(descriptor))

    return fsync


def _truncate(original: Function) -> Function:
    def truncate(path: Any, length: int) -> None:
        target = _file(path) if type(path) is int else locate(path)
        calls = target and isinstance(length, int) and load_calls()
        if not calls:
            return original(path, length)
        calls.metadata.truncate(path if type(path) is int else None, target, length, lambda: original(path, length))

    return truncate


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


def _file(file: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
    """A path or a descriptor, which may be on a copy."""
    calls = calls_in_use() if type(file) is int else None
    target = calls and calls.opening.target_of(file)
    target = target or (locate(file) if type(file) is int else locate_by_folder(file, dir_fd, follow))
    return target if target and load_calls() else None

"""Modes, owners, times, attributes, fsync and truncate."""

from __future__ import annotations

from ...base import system
from ...filesystem.mounts import locate, locate_by_folder
from .. import calls, calls_in_use, descriptor_of, load_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...base.patcher import Function


def change(original: Function) -> Function:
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
                if not target or not load_calls() or not calls.metadata.is_skipped(error, capability, target, what):
                    raise
                return None

        def on(path: str | None) -> None:
            if path is None or type(file) is not int:
                return original(*args, **options)
            rest = {key: value for key, value in options.items() if key != first}
            (getattr(system, capability) if first == "fd" else original)(path, *args[1:], **rest)

        gives_times = any((*args[1:], options.get("times"), options.get("ns")))
        calls.metadata.change(capability, target, on, not gives_times, what, follow)

    return change


def list_attributes(original: Function) -> Function:
    def listxattr(path: Any = None, *, follow_symlinks: bool = True) -> list[str]:
        def native() -> list[str]:
            return original(path, follow_symlinks=follow_symlinks)

        target = _file("." if path is None else path, None, follow_symlinks)
        return (calls.metadata.unless_unsupported("xattr", target, native) or []) if target else native()

    return listxattr


def sync(original: Function) -> Function:
    def fsync(fd: Any) -> None:
        descriptor = descriptor_of(fd)
        target = _file(descriptor) if type(descriptor) is int else None
        if not target:
            return original(fd)
        calls.metadata.fsync(descriptor, target, lambda: original(descriptor))

    return fsync


def truncate(original: Function) -> Function:
    def truncate(path: Any, length: int) -> None:
        target = _file(path) if type(path) is int else locate(path)
        if not target or not isinstance(length, int) or not load_calls():
            return original(path, length)
        calls.metadata.truncate(path if type(path) is int else None, target, length, lambda: original(path, length))

    return truncate


def _file(file: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
    """A path or a descriptor, which may be on a copy."""
    if type(file) is int:
        target = (calls.opening.target_of(file) if calls_in_use() else None) or locate(file)
    else:
        target = locate_by_folder(file, dir_fd, follow)
    return target if target and load_calls() else None

"""stat, access and listings."""

from __future__ import annotations

import os

from ...base.system import now
from ...filesystem.mounts import EVERY_DEVICE, locate_by_folder, ordinary_until
from .. import calls, load_calls, load_calls_to_read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...base.patcher import Function


def stat(original: Function) -> Function:
    follows = original.__name__ == "stat"
    known = {"dir_fd", "follow_symlinks"} if follows else {"dir_fd"}
    on_disk = original
    if os.environ.get("FSSHIM_NATIVE"):
        from ...filesystem.supervision import untrapped_on_disks

        on_disk = untrapped_on_disks(original, follows)

    def stat(path: Any, **options: Any) -> os.stat_result:
        if ordinary_until[EVERY_DEVICE] > now() or type(path) is int or (options and options.keys() - known):
            return on_disk(path, **options)
        dir_fd, follow = options.get("dir_fd"), options.get("follow_symlinks", follows)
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
        if not load_calls_to_read():
            return original(path, **options)
        target.given = path, dir_fd
        return calls.looking.stat(target, follow)

    return stat


def access(original: Function) -> Function:
    def access(path: Any, mode: int, **options: Any) -> bool:
        if original(path, mode, **options):
            return True
        if ordinary_until[EVERY_DEVICE] > now():
            return False
        target = locate_by_folder(path, options.get("dir_fd"), follow=False)
        if not target or not load_calls():  # a supervisor never sees this call
            return False
        return calls.looking.access_after_all(target, mode, lambda: original(path, mode, **options))

    return access


def listdir(original: Function) -> Function:
    def listdir(path: Any = None) -> Any:
        folder = _folder(path)
        return calls.looking.listdir(folder, lambda: original(path), _is_bytes(path)) if folder else original(path)

    return listdir


def scandir(original: Function) -> Function:
    def scandir(path: Any = None) -> Any:
        folder = _folder(path)
        return calls.looking.Listing(folder, lambda: original(path), path) if folder else original(path)

    return scandir


def _folder(path: Any) -> str | None:
    folder = None
    if path is None or type(path) is int:
        folder = locate_by_folder(".", path, follow=False)
    elif isinstance(path, (str, bytes, os.PathLike)):
        folder = locate_by_folder(os.fsdecode(path) + "/", follow=False)
    return folder if folder and load_calls_to_read() else None


def _is_bytes(path: Any) -> bool:
    return path is not None and type(path) is not int and isinstance(os.fspath(path), bytes)

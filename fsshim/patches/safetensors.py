"""safetensors, whose framework modules all save and load through two Rust callables."""

from __future__ import annotations

import errno
import functools
import os
import re
from typing import TYPE_CHECKING, Any, Callable

from ..base import report, system
from ..base.errors import attempt
from ..base.pathnames import dirname, join, split
from ..copies import takeover
from ..copies.trees import FolderTransaction
from ..filesystem import mounts, probe

if TYPE_CHECKING:
    from ..base.patcher import Function, Patcher


def apply(module: Any, patcher: Patcher) -> None:
    # Earlier releases write from start to end under the final name, which every mount takes.
    renames = [int(number) for number in re.findall(r"\d+", module.__version__)[:2]] >= [0, 8]
    patcher.replace(module, "serialize_file", functools.partial(_serialize_file, renames, module.SafetensorError))
    patcher.wrap(module, "safe_open", _safe_open)


def _serialize_file(renames: bool, failure: type[Exception], original: Function) -> Function:
    def serialize_file(*args: Any, **options: Any) -> None:
        target, save = _locate(original, args, options, position=1, follow=not renames)
        if not target or mounts.is_folder(target):
            return original(*args, **options)
        takeover.bring_mount_up_to_date(target)
        needed = ["truncate", "random-write", "rename"] if renames else []
        if system.access(target, os.F_OK, follow_symlinks=False):
            needed.append("replace" if renames else "overwrite")
        # Decided beforehand, because some mounts store the wrong bytes and report success.
        lacks = probe.missing(target, *needed)
        if not lacks:
            try:
                return original(*args, **options)
            except failure as error:
                lacks = probe.missing(target, "chmod", "fsync") if _errno(error) in probe.UNSUPPORTED else []
                if not lacks:
                    raise
        if not system.access(dirname(target), os.W_OK):
            return original(*args, **options)  # for its own error
        _announce(target, "safetensors save", f"{report.lacking(lacks)}; safetensors saves locally and then copies")
        _save_locally(target, save)

    return serialize_file


def _save_locally(target: str, save: Callable[[str], None]) -> None:
    folder, name = split(target)
    with FolderTransaction(folder) as staged:
        try:
            save(join(staged.local, name))
        except Exception as error:
            if _errno(error) in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(_errno(error), str(error)) from error  # which the transaction explains
            raise
        if attempt(system.readlink, target):  # a rename replaces the link, and leaves what it leads to alone
            system.unlink(target)


def _safe_open(original: Function, _: None, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    target, load = _locate(original, args, options, position=0, follow=True)
    if not target:
        return original(*args, **options)
    takeover.bring_mount_up_to_date(target)
    try:
        return original(*args, **options)
    except OSError as error:
        # Recent releases map privately, which most mounts without shared mmap allow.
        if not _is_unmappable(target, error):
            raise
    _announce(target, "safetensors load", f"{report.lacking(['mmap'])}; safetensors loads from a local copy")
    folder, name = split(target)
    staged = FolderTransaction(folder)
    try:
        staged.fetch(name)
        return load(join(staged.local, name))
    finally:
        staged.discard(keep=False)  # the mapping keeps the bytes


def _is_unmappable(target: str, error: OSError) -> bool:
    """A folder or an empty file cannot be mapped on a disk either."""
    refusals = (errno.ENODEV, *probe.UNSUPPORTED)
    return _errno(error) in refusals and not mounts.is_folder(target) and system.stat(target).st_size > 0


def _locate(
    original: Function, args: tuple[Any, ...], options: dict[str, Any], position: int, follow: bool
) -> tuple[str | None, Callable[[str], Any]]:
    """The real path, if it may need a fallback, and the same call for another file."""
    name = args[position] if len(args) > position else options.get("filename")

    def call(path: str) -> Any:
        if len(args) > position:
            return original(*args[:position], path, *args[position + 1 :], **options)
        return original(*args, **{**options, "filename": path})

    is_name = isinstance(name, (str, os.PathLike)) and not str(name).endswith("/")
    return mounts.locate(name, follow=follow) if is_name else None, call


def _errno(error: BaseException) -> int | None:
    """Rust puts it in the text alone."""
    found = re.search(r"(?:os error|code:) (\d+)", str(error))
    return int(found[1]) if found else None


def _announce(target: str, kind: str, text: str) -> None:
    report.fallback(mounts.label(target), kind, text)

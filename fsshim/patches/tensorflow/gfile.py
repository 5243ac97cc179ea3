"""tf.io.gfile and its aliases, which all end in one C module. Its callers pass their arguments by position."""

from __future__ import annotations

import _io
import contextlib
import glob
import os
import shutil
import weakref
from typing import Any, Iterator

from ...base import report, system
from ...base.patcher import Patcher
from ...calls import file_objects, looking, opening, removing, renaming
from ...copies import attaching, entries, takeover
from ...copies.trees import FolderTransaction
from ...filesystem import hidden, late_names, mounts, probe, versions
from ...publish import recovery, transfer
from .conventions import errors_about, locate, locate_nearest, plain_path


def apply(file_io: Any, patcher: Patcher) -> None:
    for wrapper, names in (
        (_rename, "RenameFile"),
        (_open_for_writing, "WritableFile"),
        (_open_for_reading, "BufferedInputStream"),
        (_copy, "CopyFile"),
        (_ask, "FileExists Stat"),
        (_list, "GetChildren"),
        (_match, "GetMatchingFiles"),
        (_delete, "DeleteFile"),
        (_delete_tree, "DeleteRecursively"),
    ):
        for name in names.split():
            patcher.wrap(file_io._pywrap_file_io, name, wrapper)
    patcher.wrap(file_io, "atomic_write_string_to_file", _write_atomically)


class _WritableFile:
    """The C++ class's methods, on one of fsshim's handles."""

    def __init__(self, name: Any, target: str, mode: str) -> None:
        self._name = name
        with errors_about(name):
            self._file = file_objects.open_file(_io.open, target, target, mode, -1, None, None, None, True, None)

    def append(self, data: bytes) -> None:
        self._call(self._file.write, data)

    def flush(self) -> None:
        self._call(self._file.flush)

    def tell(self) -> int:
        return self._call(self._file.tell)

    def close(self) -> None:
        self._call(self._file.close)

    def _call(self, method: Any, *args: Any) -> Any:
        with errors_about(self._name):
            return method(*args)


def _rename(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    source, target = locate(args[0], follow=False), locate(args[1], follow=False)
    # To TensorFlow, file:// is another filesystem than a bare path.
    if not source or not target or len({os.fsdecode(name).startswith("file://") for name in args[:2]}) > 1:
        return wrapped(*args, **kwargs)
    with errors_about(args[0]):
        if not args[2] and _exists(target):
            return wrapped(*args)  # which refuses
        renaming.rename(source, target)


def _write_atomically(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    """TensorFlow deletes its temporary file after a failed rename, when that may be the only whole version."""

    def write(filename: Any, contents: Any, overwrite: bool = True) -> None:
        target = locate(filename, follow=False)
        lacks = probe.missing(target, "rename", *["replace"] * bool(versions.version_of(target))) if target else []
        if not target or not lacks or not overwrite or os.path.isdir(target):
            return wrapped(*args, **kwargs)
        from tensorflow.python.util import compat

        data = compat.as_bytes(contents)
        report.fallback(mounts.label(target), "rename", f"{report.lacking(lacks)}; copying instead")
        with errors_about(filename):
            takeover.bring_mount_up_to_date(target)
            with FolderTransaction(os.path.dirname(target)) as staged:
                with _io.open(os.path.join(staged.local, os.path.basename(target)), "wb") as file:
                    file.write(data)

    write(*args, **kwargs)


def _open_for_writing(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    target = locate(args[0])
    if target:
        with errors_about(args[0]):
            recovery.settle(target)
            if probe.missing(target, *probe.LIKE_A_DISK, "overwrite") or opening.is_busy(target):
                return _WritableFile(args[0], target, "ab" if "a" in os.fsdecode(args[1]) else "wb")
    return wrapped(*args, **kwargs)


def _open_for_reading(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(_readable(args[0]))
        stream = wrapped(name, *args[1:], **kwargs)
        if name is not args[0]:
            weakref.finalize(stream, stack.pop_all().close)
        return stream


def _copy(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    target = locate(args[1])
    with _readable(args[0]) as source:
        with errors_about(args[1]):
            if target and _exists(target) and args[2] and os.path.isfile(plain_path(source) or ""):
                if entries.indexed_folder(target):
                    with contextlib.closing(_WritableFile(args[1], target, "wb")) as writer:
                        with _io.open(str(plain_path(source)), "rb") as reader:
                            return shutil.copyfileobj(reader, writer._file)
                transfer.clear_the_way(target)
        wrapped(source, *args[1:], **kwargs)


def _ask(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return _ask_once(wrapped, args, kwargs)
    except Exception as error:
        target = type(error).__name__ == "NotFoundError" and locate_nearest(args[0])
        if not target or not looking.may_exist_after_all(target):
            raise
    return _ask_once(wrapped, args, kwargs)


def _ask_once(wrapped: Any, args: Any, kwargs: Any) -> Any:
    target = locate(args[0])
    if not target:
        return wrapped(*args, **kwargs)
    with errors_about(args[0]):
        whole = recovery.whole_version(target)
        with attaching.existing(target, raise_failure=False) as found:
            return wrapped(found[0].local(found[1]) if found else args[0] if whole == target else whole)


def _list(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    folder = locate(args[0])
    return looking.listdir(folder, lambda: wrapped(*args, **kwargs)) if folder else wrapped(*args, **kwargs)


def _match(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    fixed = plain_path(args[0]) or ""
    while glob.has_magic(fixed):
        fixed = os.path.dirname(fixed) or "."
    target = locate_nearest(fixed)
    if not target:
        return wrapped(*args, **kwargs)
    # "No match" would make a job start afresh, so work that cannot be finished is an error here.
    with errors_about(args[0]):
        recovery.settle(target, inside=True)
    return [name for name in wrapped(*args, **kwargs) if not any(map(hidden.is_hidden, os.fsdecode(name).split("/")))]


def _delete(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    target = locate(args[0], follow=False)
    if not target:
        return wrapped(*args, **kwargs)
    with errors_about(args[0]):
        removing.unlink(target, lambda: system.unlink(target))


def _delete_tree(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    target = locate(args[0], follow=False)
    if not target:
        return wrapped(*args, **kwargs)

    def delete() -> None:
        existed = system.access(target, os.F_OK)
        try:
            wrapped(*args, **kwargs)
        except Exception as error:
            # In a bucket a folder goes with its last object, before TensorFlow comes to delete it.
            if type(error).__name__ != "NotFoundError" or not existed or hidden.names_in(target):
                raise

    with errors_about(args[0]):
        removing.remove_tree(target, delete)
    late_names.keep_folder(os.path.dirname(target))


def _exists(target: str) -> bool:
    recovery.settle(target)
    return system.access(target, os.F_OK)


@contextlib.contextmanager
def _readable(name: Any) -> Iterator[Any]:
    """Yield the name under which the file's present contents are, which for a pending file is its copy."""
    target = locate(name)
    with contextlib.ExitStack() as stack:
        with errors_about(name), contextlib.suppress(FileNotFoundError):
            descriptor = opening.open_descriptor(target, os.O_RDONLY, 0) if target else None
            if descriptor is not None:
                stack.enter_context(transfer.closing(descriptor))
                if mounts.descriptor_path(descriptor) != target:
                    name = os.fsencode(mounts.descriptor_path(descriptor))
        yield name

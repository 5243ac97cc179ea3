"""The calls of os that move bytes between descriptors, or choose where they go. shutil copies through them."""

from __future__ import annotations

import os
import sys
from stat import S_ISREG

from ..base import settings, system
from ..base.errors import attempt, is_failed_call
from ..filesystem.mounts import assumptions, locate
from . import calls_in_use, load_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ..base.patcher import Function, Patcher

_PAGE = 4096


def apply(module: Any, patcher: Patcher) -> None:
    patcher.replace(module, "lseek", _seek)
    patcher.replace(module, "pwrite", _write_at)
    patcher.replace(module, "pwritev", _write_at)
    if sys.platform == "linux":
        patcher.replace(module, "sendfile", _send)
        patcher.replace(module, "copy_file_range", _copy_range)


def _seek(original: Function) -> Function:
    def lseek(fd: int, position: int, whence: int, /) -> int:
        calls = calls_in_use()
        return calls.copying.seek(fd, position, whence, original) if calls else original(fd, position, whence)

    return lseek


def _write_at(original: Function) -> Function:
    def pwrite(fd: int, data: Any, offset: int, /, *flags: int) -> int:
        calls = calls_in_use()
        if not calls:
            return original(fd, data, offset, *flags)
        return calls.copying.write_at(fd, offset, lambda: original(fd, data, offset, *flags))

    return pwrite


def _send(original: Function) -> Function:
    def sendfile(*args: Any, **options: Any) -> int:
        given = [*args, *(options[n] for n in ("out_fd", "out", "in_fd", "in", "offset", "count") if n in options)]
        if len(given) != 4:
            return original(*args, **options)
        return _to_the_end(lambda: original(*args, **options), given[1], given[0], given[3], given[2], None)

    return sendfile


def _copy_range(original: Function) -> Function:
    def copy_file_range(src: int, dst: int, count: int, offset_src: Any = None, offset_dst: Any = None) -> int:
        def copy() -> int:
            native = lambda: original(src, dst, count, offset_src, offset_dst)  # noqa: E731
            return _to_the_end(native, src, dst, count, offset_src, offset_dst)

        calls = offset_dst is not None and calls_in_use()
        return calls.copying.write_at(dst, offset_dst, copy) if calls else copy()

    return copy_file_range


def _to_the_end(native: Callable[[], int], source: int, target: int, count: int, start: Any, at: Any) -> int:
    def rest(done: int, refusal: OSError | None = None) -> int | None:
        calls = (locate(target, for_locks=True) or locate(source, for_locks=True)) and load_calls()
        offsets = (None if offset is None else offset + done for offset in (start, at))
        return calls.copying.finish(source, target, count - done, *offsets, refusal) if calls else None

    if settings.current().assume and assumptions(locate(target) or locate(source) or "").get("sendfile") is False:
        if (copied := rest(0)) is not None:
            return copied
    try:
        done = native()
    except OSError as error:
        may_be_cured = is_failed_call(error) and (not isinstance(error, BlockingIOError) or _is_file(target))
        if not may_be_cured or (copied := rest(0, error)) is None:
            raise
        return copied
    if done < count:
        # A mount gives up at the end of a page. That spares most copies the request for the size.
        position = attempt(system.lseek, source, 0, os.SEEK_CUR) if start is None else start + done
        if position is not None and not position % _PAGE and position < system.fstat(source).st_size:
            done += (_is_file(target) and rest(done)) or 0
    return done


def _is_file(descriptor: int) -> bool:
    return S_ISREG(system.fstat(descriptor).st_mode)

"""mmap(2): shared mappings where the mount refuses them, and the flush and close of one on a copy."""

from __future__ import annotations

import errno
from typing import Callable, TypeVar

from .. import report
from ..errors import is_failed_call
from ..filesystem import mounts, probe
from ..staging import attaching, pending
from ..staging.copies import Copy

Mapping = TypeVar("Mapping")


def before_writing(descriptor: int) -> Copy | None:
    """A shared, writable mapping is about to be made. Return the copy that it will be on, if any."""
    copy = attaching.copy_behind(descriptor)
    if copy:
        attaching.mapping(copy)
    return copy


def instead(error: OSError, descriptor: int, writes: bool, private: Callable[[], Mapping]) -> Mapping | None:
    """After a shared mapping was refused: a private one for a reader. A writer moves to a copy, and gets None."""
    target = mounts.locate(descriptor, for_locks=True) if error.errno in (errno.ENODEV, errno.ENOSYS) else None
    if not target or (writes and not probe.missing(target, "mmap")):
        raise error
    if writes:
        attaching.take_over(target)
        report.fallback(mounts.label(target), "mmap", f"{report.lacking(['mmap'])}; mapping a local copy")
        return None
    mapping = private()  # that this works shows what was missing, with no probe to write anything
    report.fallback(mounts.label(target), "mmap for reading", f"{report.lacking(['mmap'])}; mapping privately")
    return mapping


def flushed(copy: Copy) -> None:
    pending.flushed(copy)


def closed(copy: Copy, is_dropped: bool) -> None:
    try:
        pending.closed(copy)
    except OSError as error:
        if is_dropped and is_failed_call(error):  # nobody is there to catch it
            pending.failures[str(error.filename)] = error
        raise

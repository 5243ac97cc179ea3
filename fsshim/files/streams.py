"""This process's descriptors that write straight to a mount which may take only that."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
from typing import Any, Iterator

from ..base import report, runtime, system
from ..base.errors import attempt
from ..base.pathnames import is_within
from ..filesystem import descriptors, mounts, probe, versions

# Those that were opened from Python. A close from C goes unseen, so an entry is checked before it counts.
names: dict[int, str] = {}
# Where the data ends, for those that have been moved away from there.
ends: dict[int, int] = {}
# By number. Held, with no other lock taken inside, to start a write, to close, and to move a descriptor onto a copy.
guards: dict[int, Any] = collections.defaultdict(system.new_rlock)
# The size of the last few that were closed, which some mounts show only a moment later.
_closed_with: collections.OrderedDict[str, int] = collections.OrderedDict()


@contextlib.contextmanager
def held_still(target: str) -> Iterator[list[int]]:
    """Yield the descriptors that write `target`, and keep other threads from using or closing them."""
    with contextlib.ExitStack() as stack:
        found = descriptors.own_on_file(target)
        for descriptor in found:
            guard = guards[descriptor]
            stack.callback(_let_go, guard)
            # Its holder may be in a signal handler that waits for us.
            if not guard.acquire(timeout=runtime.PATIENCE_SECONDS):
                raise report.error(errno.EBUSY, "another thread is in the middle of writing it", target)
        yield [descriptor for descriptor in found if descriptors.file_used_by(descriptor) == target]


def _let_go(guard: Any) -> None:
    if guard._is_owned():
        guard.release()


def forget(descriptor: int) -> None:
    """The number has just been given out. Its last user may have closed it from C, or still be in a slow close."""
    names.pop(descriptor, None)
    guards.pop(descriptor, None)


def add(descriptor: int) -> None:
    names[descriptor] = mounts.descriptor_path(descriptor)
    ends.pop(descriptor, None)
    descriptors.on_copies.discard(descriptor)


def drop(descriptor: int) -> None:
    """It is about to be closed."""
    target = names.pop(descriptor, None)
    size = ends.pop(descriptor, None) or attempt(system.lseek, descriptor, 0, os.SEEK_CUR)
    if target and size:
        _closed_with[target] = size
        if len(_closed_with) > 64:
            _closed_with.popitem(last=False)


def await_close(target: str) -> None:
    """Before a file's size is relied on. The kernel may remember one from before its last writer had finished."""
    size = _closed_with.pop(target, 0)
    mounts.refresh(target)
    if size and probe.known(target, "random-write") is False:
        versions.once_finished(target, size)


def are_any() -> bool:
    return bool(names)


def has(descriptor: int) -> bool:
    return descriptor in names


def of(target: str) -> list[int]:
    """Quick enough for every open, unlike a search through all descriptors."""
    if target not in names.values():
        return []
    found = [descriptor for descriptor, name in list(names.items()) if name == target]
    return [descriptor for descriptor in found if descriptors.file_used_by(descriptor) == target]


def follow(source: str, target: str | None) -> None:
    """`source` was renamed or deleted."""
    size = _closed_with.pop(source, None)
    if target:
        _closed_with.pop(target, None)
        if size:
            _closed_with[target] = size
        for descriptor, name in list(names.items()):
            if is_within(name, source):
                names[descriptor] = target + name[len(source) :]


def written_size(descriptor: int) -> int:
    """HDFS says 0 until the file is closed."""
    size = system.fstat(descriptor).st_size
    if probe.known(mounts.descriptor_path(descriptor), "random-write"):
        return size
    return max(size, ends.get(descriptor, system.lseek(descriptor, 0, os.SEEK_CUR)))


def after_fork_in_child() -> None:
    guards.clear()

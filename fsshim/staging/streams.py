"""This process's descriptors that write straight to a mount which takes only that."""

from __future__ import annotations

import _thread
import collections
import contextlib
import errno
import os
import posix
from typing import Iterator

from .. import report, runtime
from ..filesystem import descriptors, mounts, probe
from ..pathnames import is_within

_GUARD_SECONDS = 10.0

# Those that were opened from Python. A close from C goes unseen, so an entry is checked before it counts.
names: dict[int, str] = {}
# Where the data ends, for those that have been moved away from there.
ends: dict[int, int] = {}
# By number. Held, with no other lock taken inside, to write or close a descriptor, and to move it onto a copy.
guards: dict[int, _thread.RLock] = collections.defaultdict(_thread.RLock)


@contextlib.contextmanager
def held_still(target: str) -> Iterator[list[int]]:
    """Yield the descriptors that write `target`, and keep other threads from using or closing them."""
    with contextlib.ExitStack() as stack:
        found = descriptors.own_on_file(target)
        for descriptor in found:
            # Its holder may be in a signal handler that waits for us.
            if not guards[descriptor].acquire(timeout=_GUARD_SECONDS):
                raise report.error(errno.EBUSY, "another thread is in the middle of writing it", target)
            stack.callback(guards[descriptor].release)
        yield [descriptor for descriptor in found if descriptors.file_used_by(descriptor) == target]


def of(target: str) -> list[int]:
    """Quick enough for every open, unlike a search through all descriptors."""
    if target not in names.values():
        return []
    found = [descriptor for descriptor, name in list(names.items()) if name == target]
    return [descriptor for descriptor in found if descriptors.file_used_by(descriptor) == target]


def follow(source: str, target: str) -> None:
    for descriptor, name in list(names.items()):
        if is_within(name, source):
            names[descriptor] = target + name[len(source) :]


def written_size(descriptor: int) -> int:
    """HDFS says 0 until the file is closed."""
    size = posix.fstat(descriptor).st_size
    if not probe.missing(mounts.descriptor_path(descriptor), "random-write"):
        return size
    return max(size, ends.get(descriptor, posix.lseek(descriptor, 0, os.SEEK_CUR)))


runtime.at_fork(guards.clear)

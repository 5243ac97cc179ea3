"""Who holds a lock, which bytes it covers, and whether the descriptor behind it is still open."""

from __future__ import annotations

import fcntl
import itertools
import os
import threading
from typing import Iterator, NamedTuple

from ...base import system
from ...base.errors import attempt
from ...copies import attaching, entries
from ...filesystem import descriptors, mounts
from .. import seccomp

END = 1 << 63
# flock's operations, in the words of fcntl.
KINDS = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}

# Guards the lists of files and of holders, and the holders' descriptors. Nothing slow is done with it.
mutex = threading.RLock()
_tags = itertools.cycle(range(1, 64))


class Span(NamedTuple):
    start: int
    end: int
    kind: int  # F_RDLCK, F_WRLCK or, in a request, F_UNLCK

    def overlaps(self, other: Span) -> bool:
        return self.start < other.end and other.start < self.end

    def excludes(self, other: Span) -> bool:
        return self.overlaps(other) and fcntl.F_WRLCK in (self.kind, other.kind)


class Holder:
    """A process, for the locks of lockf and F_SETLK. For the others, an open file description."""

    def __init__(self, process: int | None) -> None:
        self.process = process
        self.spans: list[Span] = []
        self.calls = 0
        # Our duplicate of each descriptor that it has used -> the process and number at which that was last seen.
        self.descriptors: dict[int, tuple[int, int]] = {}

    def add(self, ours: int, process: int, number: int) -> None:
        if not descriptors.tag_of(ours):
            descriptors.set_tag(ours, next(_tags))
        self.descriptors[ours] = process, number

    def has(self, process: int, number: int) -> bool:
        if self.process not in (None, process):
            return False
        return any(self._is_at(ours, process, number) for ours in list(self.descriptors))

    def is_open(self) -> bool:
        """A process's locks end with any close. A description's last while any process has a duplicate."""
        with mutex:
            seen = [self._is_at(ours, *place) for ours, place in list(self.descriptors.items())]
        if self.process:
            return all(seen)
        return any(seen) or self._search() or self._search()  # twice, as a fork can slip past one search

    def set(self, wanted: Span) -> None:
        """As the kernel does it: what overlaps is replaced, and neighbours of one kind are joined."""
        spans = [wanted]
        for span in self.spans:
            spans += [span._replace(end=min(span.end, wanted.start)), span._replace(start=max(span.start, wanted.end))]
        joined: list[Span] = []
        for span in sorted(span for span in spans if span.start < span.end and span.kind != fcntl.F_UNLCK):
            if joined and joined[-1][1:] == (span.start, span.kind):
                span = joined.pop()._replace(end=span.end)
            joined.append(span)
        self.spans = joined

    def _is_at(self, ours: int, process: int, number: int) -> bool:
        if seccomp.is_duplicate(ours, process, number):
            return True
        return self.descriptors[ours] == (process, number) and bool(attempt(self._follow, ours, process, number))

    def _follow(self, ours: int, process: int, number: int) -> bool:
        """fsshim may have moved the descriptor to a copy, or to a newer file. If so, its tag went along."""
        if _real_name(f"/proc/{process}/fd/{number}") not in (None, name_of(ours)):
            return False
        newer = seccomp.duplicate(process, number)
        if descriptors.tag_of(newer) != descriptors.tag_of(ours):
            system.close(newer)
            return False
        is_writer = descriptors.flags_of(ours) & os.O_ACCMODE
        if self.process or is_writer:
            system.dup2(newer, ours, inheritable=False)
            system.close(newer)
        else:  # a shell may still have the older description
            self.descriptors.update({ours: (system.getpid(), -1), newer: (process, number)})
        return True

    def _search(self) -> bool:
        for process in _descendants():
            numbers = attempt(system.listdir, f"/proc/{process}/fd")
            for number, ours in itertools.product(map(int, numbers or ()), list(self.descriptors)):
                if seccomp.is_duplicate(ours, process, number):
                    self.descriptors[ours] = process, number
                    return True
        return False


def _descendants() -> Iterator[int]:
    """Parents first, so that a child which is forked meanwhile is found too."""
    own = system.getpid()
    if not system.access(f"/proc/{own}/task/{own}/children", os.F_OK):  # this kernel does not list them
        yield from {int(name) for name in system.listdir("/proc") if name.isdigit()} - {own}
        return
    family = [own]
    for process in family:
        if process != own:
            yield process
        for thread in attempt(system.listdir, f"/proc/{process}/task") or ():
            family += map(int, (attempt(mounts.read_file, f"/proc/{process}/task/{thread}/children") or b"").split())


def name_of(descriptor: int) -> str | None:
    """The real path. None for a copy that is still being made; for a deleted one, a name with no slash in front."""
    return _real_name(f"/proc/self/fd/{descriptor}")


def _real_name(link: str) -> str | None:
    # Publishing may replace the file that a reader has open, which is still the same file to the job.
    path = system.readlink(link)
    path = path[: -len(mounts.DELETED)] if path.endswith(mounts.DELETED) else path
    staged = attaching.target_of(path)
    if staged:
        return staged[1] or f"deleted {path}"
    return None if entries.folder_holding(path) else path

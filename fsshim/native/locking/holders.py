"""Who holds a lock, which bytes it covers, and whether the descriptor behind it is still open."""

from __future__ import annotations

import fcntl
import threading
from typing import NamedTuple

from ..descriptions import Description

END = 1 << 63
# flock's operations, in the words of fcntl.
KINDS = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}

# For the table, its lists of holders, and the holders' descriptors. Nothing slow is done with it.
mutex = threading.RLock()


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

    def __init__(self, description: Description, process: int | None) -> None:
        self.description, self.process = description, process
        self.spans: list[Span] = []
        self.calls = 0
        # A process's: each descriptor that it has locked through.
        self.descriptors: set[tuple[Description, int]] = set()

    def has(self, description: Description, process: int | None, number: int) -> bool:
        if process != self.process:
            return False
        return (description, number) in self.descriptors if process else description is self.description

    def is_open(self) -> bool:
        """A process's locks end with any close. A description's last while any process has a duplicate."""
        if not self.process:
            return self.description.is_open()
        return all(description.is_at(self.process, number) for description, number in list(self.descriptors))

    def name(self) -> str:
        """As it is now, which a look at any one descriptor tells."""
        any(self.description.is_at(*place) for place in list(self.description.places))
        return self.description.name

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

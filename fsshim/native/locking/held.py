"""The locks that supervised processes hold, as entries of the table of locks, and waiting for them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import threading
from typing import Iterator

from ...base.errors import ignoring
from ...base.pathnames import is_within
from ...calls.locking import stale, table
from ...locks import FLOCK
from ...locks.mode import EXCLUSIVE, FREE, SHARED
from .. import descriptions, holding
from ..caller import Call
from ..descriptions import Description
from .holders import END, Holder, Span, mutex
from .stale import CallersDescriptor
from .whole import WholeFileLock

# A blocked process -> the one that it waits for.
_waits_for: dict[int, int | None] = {}


class LockedFile(table.Entry):
    """One family of locks on one file. Its methods, but for `look` and `name`, are called with `changed` held."""

    def __init__(self, name: str, family: str) -> None:
        self.family, self._name = family, name
        self.holders: list[Holder] = []
        self.changed = threading.Condition()
        self.whole: WholeFileLock | None = None

    def look(self, wanted_path: str | None) -> None:
        if self.changed.acquire(blocking=self._name == wanted_path):
            try:
                with ignoring():
                    self.sweep()
            finally:
                self.changed.release()

    def name(self) -> str:
        with mutex:
            for holder in self.holders[:1]:
                self._name = holder.name()
            return self._name

    def lock(self, call: Call, number: int, holder: Holder, wanted: Span, wait: bool) -> None:
        if self.family == FLOCK and holder.spans and holder.spans[0].kind == fcntl.F_RDLCK != wanted.kind:
            self.unlock(holder, wanted, call)  # as the kernel does, so that two upgrades cannot wait for each other
        name, descriptor = self.name(), CallersDescriptor(call, number)
        may_be_stale = not (holder.spans or holder.description.copy or _is_nameless(name))
        if may_be_stale:
            stale.before_locking(descriptor, name)
        self._await_turn(call, holder, wanted, wait)
        if may_be_stale:
            stale.after_locking(descriptor, self.name())
        if not holder.spans and self.whole:
            holding.refresh(call, number)
        self._give_up(holder, wanted, call) if wanted.kind == fcntl.F_RDLCK else None
        holder.set(wanted)

    def _await_turn(self, call: Call, holder: Holder, wanted: Span, wait: bool) -> None:
        upgrade = table.Upgrade()
        with contextlib.ExitStack() as stack:
            stack.callback(upgrade.end)
            for _ in table.tries(wait, self.changed.wait):
                obstacle = self.obstacle(holder, wanted)
                if not obstacle and self._cover(wanted, wait):
                    return
                if wait:
                    call.raise_if_signalled()
                elif obstacle:  # whose descriptor has just been looked at, so it needs no grace
                    raise table.failure(errno.EAGAIN)
                if obstacle and holder.process:
                    if holder.process not in _waits_for:
                        stack.callback(_waits_for.pop, holder.process, None)
                    _wait_for(holder.process, obstacle[0].process)
                elif wait and not obstacle and self.whole and self.whole.mode is SHARED:
                    upgrade.begin(self.whole.own)

    def unlock(self, holder: Holder, span: Span, call: Call | None = None) -> None:
        span = span._replace(kind=fcntl.F_UNLCK)
        try:
            self._give_up(holder, span, call)
        finally:
            holder.set(span)
            self.changed.notify_all()

    def test(self, holder: Holder, wanted: Span) -> tuple[int, Span] | None:
        """The process, if it is known, and the lock that are in the way."""
        obstacle = self.obstacle(holder, wanted)
        if obstacle:
            return obstacle[0].process or -1, obstacle[1]
        if self._cover(wanted, wait=False):
            return None
        is_read = wanted.kind == fcntl.F_WRLCK and self._cover(wanted._replace(kind=fcntl.F_RDLCK), wait=False)
        return -1, Span(0, END, fcntl.F_RDLCK if is_read else fcntl.F_WRLCK)

    def obstacle(self, holder: Holder, wanted: Span) -> tuple[Holder, Span] | None:
        for other in list(self.holders):
            span = next(filter(wanted.excludes, other.spans), None) if other is not holder else None
            if span and not self._has_closed(other):
                return other, span
        return None

    def sweep(self) -> None:
        """End the locks of closed descriptors, and hold no more of the whole file than is needed."""
        name = self.name()
        for holder in list(self.holders):
            if holder.spans:
                self._has_closed(holder)
            with mutex:
                if not holder.spans and not holder.calls:
                    self.holders.remove(holder)
        if self.whole:
            held = {span.kind for holder in self.holders for span in holder.spans}
            if _is_nameless(name) or not (held or any(holder.calls for holder in self.holders)):
                self.whole.release()
            elif name != self.whole.path:
                self.whole = self.whole.follow(name)
            if self.whole.mode is EXCLUSIVE and fcntl.F_WRLCK not in held:
                self.whole.try_for(shared=True) if held else self.whole.release()
            elif self.whole.mode is SHARED and not held:
                self.whole.release()
        with mutex:
            if not self.holders and not (self.whole and self.whole.is_queued):
                table.entries.discard(self)

    def _cover(self, wanted: Span, wait: bool) -> bool:
        name, shared = self.name(), wanted.kind == fcntl.F_RDLCK
        if _is_nameless(name):
            return True
        self.whole = self.whole or WholeFileLock(name, self.family)
        if self.whole.path != name:
            self.whole = self.whole.follow(name)
        is_covered = self.whole.mode is EXCLUSIVE or (shared and self.whole.mode is not FREE)
        return is_covered or self.whole.try_for(shared, self.changed if wait else None)

    def _has_closed(self, holder: Holder) -> bool:
        if holder.is_open():
            return False
        with ignoring():  # there is no caller to tell, and the command's status will
            self.unlock(holder, Span(0, END, fcntl.F_UNLCK))
        return True

    def _give_up(self, holder: Holder, span: Span, call: Call | None) -> None:
        if any(held.kind == fcntl.F_WRLCK for held in filter(span.overlaps, holder.spans)):
            holding.publish(holder.description, call)


def is_holding(call: Call, number: int, family: str, by_process: bool) -> bool:
    if not table.entries:
        return False
    with mutex:
        return _find(descriptions.of(call, number), family, call.process if by_process else None, number) is not None


@contextlib.contextmanager
def using(call: Call, number: int, family: str, by_process: bool) -> Iterator[tuple[LockedFile, Holder]]:
    """The file behind one of the caller's descriptors, and the holder that the descriptor stands for."""
    while True:
        with mutex:
            place = descriptions.of(call, number), family, call.process if by_process else None, number
            file, holder = _find(*place) or _add(*place)
            holder.calls += 1
        with file.changed:
            try:
                # The same process may have closed the file, and so lost its locks, before it opened it again.
                if holder.is_open():
                    yield file, holder
                    return
                file._has_closed(holder)
            finally:
                with mutex:
                    holder.calls -= 1
                file.sweep()


def sweep(closed_by: int | None = None, name: str | None = None) -> None:
    """Look at once. A process that closes any descriptor of a file loses the locks that it holds as a process."""
    for file in [file for file in table.all_of(LockedFile) if name is None or file.name() == name]:
        with file.changed:
            for holder in [holder for holder in file.holders if closed_by and holder.process == closed_by]:
                file.unlock(holder, Span(0, END, fcntl.F_UNLCK))
            file.sweep()


def step_aside(path: str) -> None:
    """Close our own descriptors at or below `path`, which would keep it from being moved or deleted."""
    for file in table.all_of(LockedFile):
        if file.whole and is_within(file.whole.path, path):
            with file.changed:
                file.whole.leave_kernel()


def _find(description: Description, family: str, process: int | None, number: int) -> tuple[LockedFile, Holder] | None:
    for file in table.all_of(LockedFile):
        for holder in file.holders if file.family == family else ():
            if holder.has(description, process, number):
                return file, holder
    return None


def _add(description: Description, family: str, process: int | None, number: int) -> tuple[LockedFile, Holder]:
    files = (file for file in table.all_of(LockedFile) if file.family == family and file.name() == description.name)
    file = next(files, None) or LockedFile(description.name, family)
    same_process = (holder for holder in file.holders if process and holder.process == process)
    holder = next(filter(Holder.is_open, same_process), None)
    if holder is None:
        file.holders.append(holder := Holder(description, process))
    holder.descriptors.add((description, number))
    table.add(file)
    return file, holder


def _is_nameless(name: str) -> bool:
    return not name.startswith("/")


def _wait_for(process: int, other: int | None) -> None:
    _waits_for[process] = other
    for _ in range(len(_waits_for)):
        other = _waits_for.get(other) if other else None
        if other == process:
            raise table.failure(errno.EDEADLK)

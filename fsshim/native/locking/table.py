"""The locks that supervised processes hold, and waiting for them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import threading
from typing import Iterator

from ... import locks
from ...base import system
from ...base.errors import attempt, ignoring
from ...base.pathnames import is_within
from ...calls import opening
from ...copies import writeback
from ...locks import FLOCK
from .. import closing, seccomp
from ..caller import Call
from .holders import END, Holder, Span, mutex, name_of
from .whole import WholeFileLock

# Most closes are not trapped, and are found by looking. Another supervisor may be as late with its own.
_LOOK_SECONDS = 0.02
_GRACE_SECONDS = 3 * _LOOK_SECONDS

_files: list[LockedFile] = []
# A blocked process -> the one that it waits for.
_waits_for: dict[int, int | None] = {}


class LockedFile:
    """One family of locks on one file. Its methods are called with `changed` held."""

    def __init__(self, name: str, family: str) -> None:
        self.family, self._name = family, name
        self.holders: list[Holder] = []
        self.changed = threading.Condition()
        self.whole: WholeFileLock | None = None

    def name(self) -> str:
        with mutex:
            for holder in self.holders[:1]:
                self._name = name_of(next(iter(holder.descriptors))) or self._name
            return self._name

    def lock(self, call: Call, holder: Holder, wanted: Span, wait: bool) -> None:
        if self.family == FLOCK and holder.spans and holder.spans[0].kind == fcntl.F_RDLCK != wanted.kind:
            self.unlock(holder, wanted)  # as the kernel does, so that two upgrades cannot wait for each other
        deadline = system.now() + _GRACE_SECONDS
        with contextlib.ExitStack() as stack:
            upgrade = None
            while (obstacle := self.obstacle(holder, wanted)) or not self._cover(wanted, wait):
                if not wait and (obstacle or system.now() > deadline):
                    raise seccomp.failure(errno.EAGAIN)
                if obstacle and holder.process:
                    if holder.process not in _waits_for:
                        stack.callback(_waits_for.pop, holder.process, None)
                    _wait_for(holder.process, obstacle[0].process)
                elif wait and not obstacle and not upgrade and self.whole and self.whole.shared:
                    upgrade = locks.Lock(self.whole.path, "upgrade", locks.plan(self.whole.path, self.family))
                    if not upgrade.acquire(wait=False):  # two hosts would each wait for the other's shared lock
                        raise seccomp.failure(errno.EDEADLK)
                    stack.callback(upgrade.release)
                self.changed.wait(_LOOK_SECONDS)
                if wait:
                    call.raise_if_signalled()
        if not holder.spans and self.whole:
            _catch_up(call, self.whole.path)
        self._give_up(holder, wanted) if wanted.kind == fcntl.F_RDLCK else None
        holder.set(wanted)

    def unlock(self, holder: Holder, span: Span) -> None:
        span = span._replace(kind=fcntl.F_UNLCK)
        try:
            self._give_up(holder, span)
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
                is_done = not holder.spans and not holder.calls
                if is_done:
                    self.holders.remove(holder)
            for ours in holder.descriptors if is_done else ():
                attempt(system.close, ours)
        if self.whole:
            held = {span.kind for holder in self.holders for span in holder.spans}
            if _is_nameless(name) or not (held or any(holder.calls for holder in self.holders)):
                self.whole.release()
            elif name != self.whole.path:
                self.whole = self.whole.follow(name)
            if self.whole.shared is False and fcntl.F_WRLCK not in held:
                self.whole.try_for(shared=True) if held else self.whole.release()
            elif self.whole.shared and not held:
                self.whole.release()
        with mutex:
            if not self.holders and not (self.whole and self.whole.is_queued) and self in _files:
                _files.remove(self)

    def watch(self) -> None:
        while self in _files:
            system.sleep(_LOOK_SECONDS)
            with self.changed, ignoring():
                self.sweep()

    def _cover(self, wanted: Span, wait: bool) -> bool:
        name, shared = self.name(), wanted.kind == fcntl.F_RDLCK
        if _is_nameless(name):
            return True
        self.whole = self.whole or WholeFileLock(name, self.family)
        if self.whole.path != name:
            self.whole = self.whole.follow(name)
        return self.whole.shared in (False, shared) or self.whole.try_for(shared, self.changed if wait else None)

    def _has_closed(self, holder: Holder) -> bool:
        if holder.is_open():
            return False
        with ignoring():  # there is no caller to tell, and the command's status will
            self.unlock(holder, Span(0, END, fcntl.F_UNLCK))
        return True

    def _give_up(self, holder: Holder, span: Span) -> None:
        """The next holder must find what this one wrote, in this file and in those that it has closed."""
        if any(held.kind == fcntl.F_WRLCK for held in filter(span.overlaps, holder.spans)):
            closing.catch_up(to_the_end=True)
            copy = opening.copy_behind(list(holder.descriptors)[-1])
            if copy:
                with closing.remembering_failure(copy):
                    writeback.sync(copy)


def is_holding(call: Call, number: int, family: str, by_process: bool) -> bool:
    with mutex:
        return _find(call.process, number, family, by_process) is not None


@contextlib.contextmanager
def using(call: Call, number: int, family: str, by_process: bool) -> Iterator[tuple[LockedFile, Holder]]:
    """The file behind one of the caller's descriptors, and the holder that the descriptor stands for."""
    while True:
        with mutex:
            file, holder = _find(call.process, number, family, by_process) or _add(call, number, family, by_process)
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
    for file in [file for file in list(_files) if name is None or file.name() == name]:
        with file.changed:
            for holder in [holder for holder in file.holders if closed_by and holder.process == closed_by]:
                file.unlock(holder, Span(0, END, fcntl.F_UNLCK))
            file.sweep()


def step_aside(path: str) -> None:
    """Close our own descriptors at or below `path`, which would keep it from being moved or deleted."""
    for file in list(_files):
        if file.whole and is_within(file.whole.path, path):
            with file.changed:
                file.whole.leave_kernel()


def _find(process: int, number: int, family: str, by_process: bool) -> tuple[LockedFile, Holder] | None:
    for file in _files:
        for holder in file.holders if file.family == family else ():
            if bool(holder.process) == by_process and holder.has(process, number):
                return file, holder
    return None


def _add(call: Call, number: int, family: str, by_process: bool) -> tuple[LockedFile, Holder]:
    ours = seccomp.duplicate(call.process, number)
    name = name_of(ours) or f"unknown {ours}"
    file = next((file for file in _files if file.family == family and file.name() == name), None)
    if file is None:
        _files.append(file := LockedFile(name, family))
        threading.Thread(target=file.watch, daemon=True).start()
    same_process = (holder for holder in file.holders if by_process and holder.process == call.process)
    holder = next(filter(Holder.is_open, same_process), None)
    if holder is None:
        file.holders.append(holder := Holder(call.process if by_process else None))
    holder.add(ours, call.process, number)
    return file, holder


def _is_nameless(name: str) -> bool:
    return not name.startswith("/")


def _catch_up(call: Call, path: str) -> None:
    """The new holder must find what the last one wrote, which may be a new file."""
    number = call.arguments[0]
    with call.borrowed(number) as ours:
        opening.catch_up(ours, path)
        if not seccomp.is_duplicate(ours, call.process, number):
            call.replace(number, ours)


def _wait_for(process: int, other: int | None) -> None:
    _waits_for[process] = other
    for _ in range(len(_waits_for)):
        other = _waits_for.get(other) if other else None
        if other == process:
            raise seccomp.failure(errno.EDEADLK)

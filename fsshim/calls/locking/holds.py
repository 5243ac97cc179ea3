"""The locks that fsshim keeps on behalf of this process's descriptors, and noticing when those are closed."""

from __future__ import annotations

import _io
import contextlib
import errno
import gc
import itertools
import os
from typing import Any

from ... import locks
from ...base import runtime, system
from ...base.errors import attempt, ignoring
from ...filesystem import descriptors, hidden, host, mounts
from ...locks import FCNTL, FLOCK
from ...locks.mode import EXCLUSIVE, FREE, LOST, SHARED
from . import staged, table
from .kernel import MET, KernelLock, Native

_FORMER_NAME_SECONDS = 1.0

_tags = itertools.cycle(range(1, MET))


class Hold(table.Entry):
    """A flock belongs to an open file description, which a tag identifies. A lockf belongs to the process."""

    def __init__(self, descriptor: int, path: str, family: str, plan: locks.Plan, native: Native) -> None:
        self.descriptor, self.path, self.family = descriptor, path, family
        self.key = f"the {family} of {path} through {descriptor if family == FLOCK else 'any descriptor'}"
        self.lock = locks.Lock(path, family, plan, inheritable=family == FLOCK)
        self.kernel = KernelLock(path, family, native) if plan.kernel else None
        self.copy: staged.Copy | None = None
        self.is_inherited = False
        # It is to end. If that is interrupted, the next sweep finishes it.
        self.is_over = False
        # After a rename, the lock on the name before, to which the file may soon return.
        self._former: locks.Lock | None = None
        self._former_until = 0.0
        self._tag = 0
        self._name = mounts.descriptor_path(descriptor)

    def turn(self, seconds: float | None) -> Any:
        """Threads take turns with a hold, and with making it."""
        # A process id alone could be that of another container's process.
        return host.exclusive(f"{self.key} in {runtime.process.id}, {runtime.process.started_at}", seconds=seconds)

    def look(self, wanted_path: str | None) -> None:
        if not self.is_through(self.descriptor):
            patience = runtime.PATIENCE_SECONDS if self.path == wanted_path else 0
            with ignoring(errno.EBUSY, errno.EDEADLK), self.turn(patience):
                if self in table.entries and not self.is_through(self.descriptor) and not self.moves_to_a_duplicate():
                    self.leave()
        if not self.is_over:
            self.follow()
            self._follow_rename(wanted_path)

    def attach(self, descriptor: int) -> None:
        """Only once it is granted, since forked relatives that are still waiting share the description."""
        if descriptors.tag_of(descriptor) in (0, MET):
            in_use = {hold._tag for hold in table.all_of(Hold)}
            free = (tag for tries, tag in enumerate(_tags) if tag not in in_use or tries > MET)
            descriptors.set_tag(descriptor, next(free) if self.family == FLOCK else MET)
        self.descriptor, self._tag = descriptor, descriptors.tag_of(descriptor)
        table.add(self)
        descriptors.when_closed(descriptor, table.sweep)

    def is_through(self, descriptor: int) -> bool:
        tag = attempt(descriptors.tag_of, descriptor)
        if self.is_over or not tag or (self.family == FLOCK and tag != self._tag):
            return False
        # Tags are few, and a relative's hold on another file may have the same one.
        return descriptor == self.descriptor or (
            self.family == FLOCK and attempt(mounts.descriptor_path, descriptor) == self._name
        )

    def moves_to_a_duplicate(self) -> bool:
        """A flock lasts until the last duplicate is closed. A lockf ends with the descriptor that took it."""
        if self.family == FCNTL or self.is_over:
            return False
        taken = {
            hold.descriptor for hold in table.all_of(Hold) if hold.family == FLOCK and hold.is_through(hold.descriptor)
        }
        for other in set(descriptors.own()) - taken:
            # If the file was renamed since the last look, the tag is all there is to go by.
            has_tag = attempt(descriptors.tag_of, other) == self._tag
            if has_tag and (self.is_through(other) or not system.access(self._name, os.F_OK)):
                self.attach(other)
                return True
        return False

    def follow(self) -> None:
        """The file may have been renamed, or the descriptor moved onto a copy."""
        name = attempt(mounts.descriptor_path, self.descriptor)
        if name and name != self._name:
            copy = staged.copy_behind(self.descriptor)
            if self.is_through(self.descriptor):  # else another thread has just closed it
                attempt(self.lock.follow, name)
                self._name, self.copy = name, copy

    def _follow_rename(self, wanted_path: str | None) -> None:
        path = attempt(staged.target_of, self.descriptor) if self.copy else self._name
        path = path if path and not _is_set_aside(path) else self.path
        former = self._former
        is_wanted = wanted_path in (self.lock.path, former.path if former else self.path)
        if path != self.path or former:
            with ignoring(), self.turn(runtime.PATIENCE_SECONDS if is_wanted else 0):
                if path != self.path:
                    self._move_to(path)
                if is_wanted or system.now() > self._former_until:
                    self._leave_former_name()

    def _move_to(self, path: str) -> None:
        """The job has renamed the file. The lock takes the new name too, unless somebody has that one."""
        if not self.is_through(self.descriptor) or self.lock.mode not in (SHARED, EXCLUSIVE):
            return
        old = self.lock
        if self._former and self._former.path != path:
            self._leave_former_name()
        self._former = self._former or locks.Lock(path, self.family, old.plan, inheritable=self.family == FLOCK)
        if self._former.acquire(old.mode is SHARED, wait=False):
            self.lock, self._former = self._former, old
        if self.kernel:
            self.kernel.path = path
        self.path, self._former_until = path, system.now() + _FORMER_NAME_SECONDS

    def _leave_former_name(self) -> None:
        if self._former:
            self._former.leave()
        self._former = None

    def publish(self) -> None:
        if self.lock.mode in (EXCLUSIVE, LOST):
            staged.publish(self.copy, for_other_hosts=self.lock.plan.backend is not None)

    def unlock(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.follow()
        self.is_over = True
        if self.family == FLOCK:
            descriptors.set_tag(descriptor, MET)  # which also tells forked relatives
        failure = self._publish_for_the_last_time()
        self.drop(descriptor)
        if failure:
            raise failure

    def drop(self, descriptor: int) -> None:
        self.is_over = True
        self._leave_former_name()
        self.lock.release()
        if self.kernel:
            self.kernel.unlock(descriptor)
        table.entries.discard(self)

    def leave(self) -> None:
        """After a close, which leaves the lock to any forked relative."""
        self.is_over = True
        failure = self._publish_for_the_last_time()
        if failure:
            staged.keep_failure(self.path, failure)
        self._leave_former_name()
        self.lock.leave()
        if self.kernel:
            self.kernel.leave()
        table.entries.discard(self)

    def _publish_for_the_last_time(self) -> OSError | None:
        """An interruption keeps the lock, so that no rival comes before the publish. A failure does not."""
        try:
            self.publish()
        except OSError as error:
            if error.errno is None:
                raise
            return error
        return None


def _is_set_aside(path: str) -> bool:
    """By fsshim or the mount's client, or onto a copy that is still being made. To the job that is no rename."""
    return any(map(hidden.is_hidden, path.split("/"))) or staged.is_in_scratch(path)


def find(family: str, descriptor: int, path: str | None) -> Hold | None:
    holds = [hold for hold in table.all_of(Hold) if hold.family == family and not hold.is_over]
    own = [hold for hold in holds if hold.descriptor == descriptor and hold.is_through(descriptor)]
    others = (hold for hold in holds if (hold.path == path if family == FCNTL else hold.is_through(descriptor)))
    return own[0] if own else next(others, None)


def flush_locked_files() -> None:
    """Python flushes a file that was never closed after the exit hooks, when its lock would be gone."""
    writing = {
        hold.descriptor for hold in table.all_of(Hold) if hold.lock.mode in (EXCLUSIVE, LOST) and not hold.is_inherited
    }
    for file in gc.get_objects() if writing else ():
        if issubclass(type(file), (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)):
            with ignoring(), contextlib.suppress(ValueError, TypeError, AttributeError):  # Python tries again
                # Asking one of our own streams for its descriptor would make a copy.
                if _io.FileIO.fileno(getattr(file, "buffer", file).raw) in writing:
                    file.flush()


def after_fork_in_child() -> None:
    for hold in table.all_of(Hold):
        hold.copy, hold.is_inherited = None, True
        if hold.lock.mode is FREE:
            table.entries.discard(hold)

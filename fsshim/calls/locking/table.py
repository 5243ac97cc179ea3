"""The locks that fsshim keeps on behalf of descriptors, and noticing when those are closed."""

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
from ...filesystem import descriptors, host, mounts
from ...locks import FCNTL, FLOCK
from . import staged
from .kernel import MET, KernelLock, Native

# A close from C goes past every patch, and is found by looking.
LOOK_SECONDS = 0.02

_holds: set[Hold] = set()
_tags = itertools.cycle(range(1, MET))
_process = host.new_token()


class Hold:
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
        self._tag = 0
        self._name = mounts.descriptor_path(descriptor)

    def turn(self, seconds: float | None) -> Any:
        """Threads take turns with a hold, and with making it."""
        return host.exclusive(f"{self.key} in {_process}", seconds=seconds)

    def attach(self, descriptor: int) -> None:
        """Only once it is granted, since forked relatives that are still waiting share the description."""
        if descriptors.tag_of(descriptor) in (0, MET):
            in_use = {hold._tag for hold in list(_holds)}
            free = (tag for tries, tag in enumerate(_tags) if tag not in in_use or tries > MET)
            descriptors.set_tag(descriptor, next(free) if self.family == FLOCK else MET)
        self.descriptor, self._tag = descriptor, descriptors.tag_of(descriptor)
        _holds.add(self)
        descriptors.when_closed(descriptor, sweep)
        _watcher.start()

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
        taken = {hold.descriptor for hold in list(_holds) if hold.family == FLOCK and hold.is_through(hold.descriptor)}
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

    def publish(self) -> None:
        if self.copy and self.lock.shared is False:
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
        self.lock.release()
        if self.kernel:
            self.kernel.unlock(descriptor)
        _holds.discard(self)

    def leave(self) -> None:
        """After a close, which leaves the lock to any forked relative."""
        self.is_over = True
        failure = self._publish_for_the_last_time()
        if failure:
            staged.keep_failure(self.path, failure)
        self.lock.leave()
        if self.kernel:
            self.kernel.leave()
        _holds.discard(self)

    def _publish_for_the_last_time(self) -> OSError | None:
        """An interruption keeps the lock, so that no rival comes before the publish. A failure does not."""
        try:
            self.publish()
        except OSError as error:
            if error.errno is None:
                raise
            return error
        return None


def find(family: str, descriptor: int, path: str | None) -> Hold | None:
    holds = [hold for hold in list(_holds) if hold.family == family and not hold.is_over]
    own = [hold for hold in holds if hold.descriptor == descriptor and hold.is_through(descriptor)]
    others = (hold for hold in holds if (hold.path == path if family == FCNTL else hold.is_through(descriptor)))
    return own[0] if own else next(others, None)


def sweep(path: str | None = None) -> None:
    """End the holds whose descriptors have been closed. If another thread is at it, wait only for those on `path`."""
    for hold in list(_holds):
        if not hold.is_through(hold.descriptor):
            with ignoring(errno.EBUSY, errno.EDEADLK), hold.turn(runtime.PATIENCE_SECONDS * (hold.path == path)):
                if hold in _holds and not hold.is_through(hold.descriptor) and not hold.moves_to_a_duplicate():
                    hold.leave()
        if not hold.is_over:
            hold.follow()


def flush_locked_files() -> None:
    """Python flushes a file that was never closed after the exit hooks, when its lock would be gone."""
    writing = {hold.descriptor for hold in list(_holds) if hold.lock.shared is False and not hold.is_inherited}
    for file in gc.get_objects() if writing else ():
        if issubclass(type(file), (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)):
            with ignoring(), contextlib.suppress(ValueError, TypeError, AttributeError):  # Python tries again
                # Asking one of our own streams for its descriptor would make a copy.
                if _io.FileIO.fileno(getattr(file, "buffer", file).raw) in writing:
                    file.flush()


def after_fork_in_child() -> None:
    global _process
    _process = host.new_token()
    for hold in list(_holds):
        hold.copy, hold.is_inherited = None, True
        if hold.lock.shared is None:
            _holds.discard(hold)


_watcher = runtime.Timer(LOOK_SECONDS, sweep, lambda: _holds)

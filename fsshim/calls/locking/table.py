"""The locks that fsshim keeps on behalf of descriptors, and noticing when those are closed."""

from __future__ import annotations

import _io
import contextlib
import errno
import gc
import itertools
import os
import posix
import threading
from typing import Iterator

from ... import locks, runtime
from ...errors import ignoring
from ...filesystem import descriptors, mounts
from ...locks import FCNTL, FLOCK
from ...staging import pending
from ...staging.copies import Copy
from .. import descriptor_of, opening
from .kernel import MET, KernelLock, Native

# A close from C goes past every patch, and is found by looking.
LOOK_SECONDS = 0.02
_CLOSED = -1

_holds: list[Hold] = []
_mutex = threading.RLock()
_tags = itertools.cycle(range(1, MET))


class Hold:
    """A flock belongs to an open file description, which a tag identifies. A lockf belongs to the process."""

    def __init__(self, descriptor: int, path: str, family: str, plan: locks.Plan, native: Native) -> None:
        self.descriptor, self.path, self.family = descriptor, path, family
        self.lock = locks.Lock(path, family, plan, inheritable=family == FLOCK)
        self.kernel = KernelLock(path, family, native) if plan.kernel else None
        self.copy: Copy | None = None
        self.mutex = threading.RLock()
        self.callers = 0
        self.is_inherited = False
        self._tag = 0
        self._name = mounts.descriptor_path(descriptor)

    def attach(self, descriptor: int) -> None:
        """Only once it is granted, since forked relatives that are still waiting share the description."""
        self.descriptor, self._tag = descriptor, descriptors.tag_of(descriptor)
        if self._tag in (0, MET):
            in_use = {hold._tag for hold in _holds}
            free = (tag for tries, tag in enumerate(_tags) if tag not in in_use or tries > MET)
            descriptors.set_tag(descriptor, next(free) if self.family == FLOCK else MET)
            self._tag = descriptors.tag_of(descriptor)
        descriptors.when_closed(descriptor, sweep)
        _watcher.start()

    def is_through(self, descriptor: int) -> bool:
        if descriptor == _CLOSED:  # another thread is ending this hold
            return False
        try:
            tag = descriptors.tag_of(descriptor)
            if self.family == FCNTL:
                return descriptor == self.descriptor and tag != 0
            if not tag or tag != self._tag:
                return False
            # Tags are few, and a relative's hold on another file may have the same one.
            return descriptor == self.descriptor or mounts.descriptor_path(descriptor) == self._name
        except OSError:
            return False

    def is_open(self) -> bool:
        """A flock lasts until the last duplicate is closed. A lockf ends with the descriptor that took it."""
        if self.is_through(self.descriptor):
            self._follow()
            return True
        if self.family == FCNTL:
            return False
        taken = {hold.descriptor for hold in _holds if hold.family == FLOCK and hold.is_through(hold.descriptor)}
        for other in set(descriptors.own()) - taken:
            # If the file was renamed since the last look, the tag is all there is to go by.
            if self.is_through(other) or (self._has_tag(other) and not posix.access(self._name, os.F_OK)):
                self.attach(other)
                self._follow()
                return True
        return False

    def publish(self) -> None:
        """The next holder must find what this one wrote. On this host it shares the copy, so rows can wait."""
        if self.copy and self.lock.shared is False:
            pending.sync(self.copy, rows_too=self.lock.plan.backend is not None)

    def unlock(self, descriptor: int) -> None:
        with contextlib.ExitStack() as stack:
            if self.kernel:
                stack.callback(self.kernel.unlock, descriptor)
            stack.callback(self.lock.release)
            self.descriptor = descriptor
            self._follow()
            if self.family == FLOCK:
                descriptors.set_tag(descriptor, MET)  # which also tells forked relatives
            self.publish()

    def leave(self) -> None:
        try:
            self.publish()
        except OSError as error:
            if error.errno != errno.EDEADLK:  # else a finalizer closed it in the middle of its publish
                pending.failures[self.path] = error
        finally:
            self.lock.leave()
            if self.kernel:
                self.kernel.leave()

    def _has_tag(self, descriptor: int) -> bool:
        with ignoring():
            return descriptors.tag_of(descriptor) == self._tag
        return False

    def _follow(self) -> None:
        """The file may have been renamed, or the descriptor moved onto a copy."""
        with ignoring():
            name = mounts.descriptor_path(self.descriptor)
            if name != self._name:
                self._name, self.copy = name, opening.copy_behind(self.descriptor)
                self.lock.follow(name)


def find(family: str, descriptor: int, path: str | None) -> Hold | None:
    holds = [hold for hold in _holds if hold.family == family and hold.descriptor != _CLOSED]
    own = [hold for hold in holds if hold.descriptor == descriptor]
    if family == FCNTL:
        return next(iter(own + [hold for hold in holds if hold.path == path]), None)
    return next(iter(own or [hold for hold in holds if hold.is_through(descriptor)]), None)


@contextlib.contextmanager
def using(descriptor: int, path: str, family: str, plan: locks.Plan, native: Native) -> Iterator[Hold]:
    """The descriptor's hold, or a new one. It stays in the table afterwards only if it is locked."""
    for ending in [hold for hold in _holds if hold.descriptor == _CLOSED and hold.path == path]:
        with ending.mutex:  # the watcher is releasing it, and after a close the lock must be free
            pass
    with _mutex:
        hold = find(family, descriptor, path)
        if hold is None:
            hold = Hold(descriptor, path, family, plan, native)
            hold.callers += 1  # before it is in the table, where a finalizer's sweep could meet it
            _holds.append(hold)
        else:
            hold.callers += 1
    try:
        yield hold
    finally:
        with _mutex:
            if hold.lock.shared is None and hold.callers == 1 and hold in _holds:
                _holds.remove(hold)
            hold.callers -= 1


def sweep() -> None:
    """End the holds whose descriptors have been closed."""
    for hold in list(_holds):
        with _mutex:
            if hold.callers or hold not in _holds or hold.is_open():
                continue
            hold.mutex.acquire()
            hold.descriptor, hold.callers = _CLOSED, 1
        try:
            hold.leave()
        finally:
            hold.mutex.release()
            with _mutex:
                _holds.remove(hold)


def _flush_locked_files() -> None:
    """Python flushes a file that was never closed after the exit hooks, when its lock would be gone."""
    writing = {hold.descriptor: hold for hold in _holds if hold.lock.shared is False and not hold.is_inherited}
    for file in gc.get_objects() if writing else ():
        if type(file) in (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):  # Python tries again, and reports it
                if descriptor_of(file) in writing:
                    file.flush()


def _in_child() -> None:
    global _mutex
    _mutex = threading.RLock()
    _holds[:] = [hold for hold in _holds if hold.lock.shared is not None]
    for hold in _holds:
        hold.mutex, hold.callers, hold.copy, hold.is_inherited = threading.RLock(), 0, None, True
    if _holds:
        _watcher.start()


_watcher = runtime.Timer(LOOK_SECONDS, sweep, lambda: _holds)
runtime.before_children(sweep)  # a child must find a closed file unlocked
runtime.at_exit(runtime.FLUSH, _flush_locked_files)
runtime.at_fork(_in_child)

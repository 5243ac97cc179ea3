"""The lock handlers of the test filesystem, for profiles that say something about locks."""

import ctypes
import errno
import fcntl
import os
import threading
import time
from typing import NamedTuple

from support import lowlevel
from support.profiles import GRANTED, HANGS, SHARED

POLL = 0.002

# close() returns before the kernel tells the filesystem, so a lock may look held for a moment longer.
RELEASE_DELAY = 0.02


class BadMoment(NamedTuple):
    """SHARED, except that the first call, and all for `seconds` after it, fail with `errno` or else stall."""

    errno: object = None
    seconds: float = 0


def wait_for(request, attempt, blocking):
    # Polling, because a thread that is blocked on the backing file would miss an interrupt.
    deadline = time.monotonic() + RELEASE_DELAY
    while True:
        try:
            attempt()
            return
        except BlockingIOError:
            if not blocking and time.monotonic() > deadline:
                raise
        if blocking and lowlevel.interrupted(request):
            raise OSError(errno.EINTR, "interrupted")
        time.sleep(POLL)


class RemoteLocks:
    def __init__(self, profile, nodes):
        self._profile = profile
        self._nodes = nodes
        self._owners = {}
        self._bad_until = None

    def handlers(self):
        """Only those that the profile asks for: without a handler, the kernel does the locking."""
        handlers = {}
        if self._profile.flock is not None:
            handlers.update(flock=self.flock)
        if self._profile.fcntl is not None:
            handlers.update(getlk=self.getlk, setlk=self.setlk)
        return handlers

    def flock(self, request, number, info, operation):
        if not self._is_real(self._profile.flock, unlocking=operation & fcntl.LOCK_UN):
            return
        fd = info[0].fh
        unfit = os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY
        if self._profile.flock_open_mode and not operation & fcntl.LOCK_UN:
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == unfit:
                raise OSError(self._profile.flock_open_mode, "wrong open mode")
        wait_for(request, lambda: fcntl.flock(fd, operation | fcntl.LOCK_NB), not operation & fcntl.LOCK_NB)

    def setlk(self, request, number, info, lock, blocking):
        if self._is_real(self._profile.fcntl, unlocking=lock[0].l_type == fcntl.F_UNLCK):
            wait_for(request, lambda: self._range_call(number, info, fcntl.F_OFD_SETLK, lock), blocking)

    def getlk(self, request, number, info, lock):
        if self._is_real(self._profile.fcntl, unlocking=False):
            answer = self._range_call(number, info, fcntl.F_OFD_GETLK, lock)
            ctypes.memmove(lock, answer, len(answer))
        else:
            lock[0].l_type = fcntl.F_UNLCK
        lock[0].l_pid = 0
        return lowlevel.reply_lock(request, lock)

    def closed(self, number, info):
        """POSIX: closing any descriptor of a file ends the owner's byte-range locks on it."""
        self._owners.pop((number, info[0].lock_owner), None)

    def _is_real(self, behaviour, unlocking):
        if isinstance(behaviour, BadMoment):
            now = time.monotonic()
            self._bad_until = self._bad_until or now + behaviour.seconds
            if behaviour.errno and now <= self._bad_until:
                raise OSError(behaviour.errno, "a bad moment")
            time.sleep(max(self._bad_until - now, 0))
            behaviour = SHARED
        if behaviour == HANGS:
            threading.Event().wait()
        if behaviour not in (SHARED, GRANTED):
            raise OSError(behaviour, "no locks")
        if unlocking and self._profile.unlock:
            raise OSError(self._profile.unlock, "no unlocking")
        return behaviour == SHARED

    def _range_call(self, number, info, command, lock):
        # One open file for each owner: locks that belong to this process would never conflict.
        key = (number, info[0].lock_owner)
        file = self._owners.get(key)
        if file is None:
            path = self._nodes[number].path
            file = self._owners.setdefault(key, open(path, "r+b" if os.access(path, os.W_OK) else "rb", 0))
        lock[0].l_pid = 0
        return fcntl.fcntl(file, command, bytes(lock[0]))

"""Waiting for fsshim's lock on a database, for as long as SQLite's busy timeout allows."""

from __future__ import annotations

import _thread
import contextlib
import threading
from typing import Callable

from ... import locks, runtime
from ...filesystem import host

# The holder may have committed already, so that on a disk nobody would wait. It gets this long to publish.
_HANDOVER_SECONDS = 1.0


class Turn:
    """Used with `mutex` held, which it lets go of while it waits."""

    def __init__(self, target: str, mutex: threading.Condition) -> None:
        self._target, self._mutex = target, mutex
        self._wish = f"the wish to write {target}"
        self._lock: locks.Lock | None = None
        self._is_queued = False
        self._waiters = 0
        self._error: OSError | None = None

    @property
    def is_awaited(self) -> bool:
        return self._waiters > 0

    def is_wanted(self) -> bool:
        """Whether another process of this host is waiting."""
        return host.is_held(self._wish)

    def take(self, timeout: Callable[[], float]) -> bool:
        if not self._lock and not self._is_queued and not self.is_wanted():
            self._lock = self._acquire(wait=False)
        if self._lock:
            return True
        seconds = max(timeout(), _HANDOVER_SECONDS)
        if not self._is_queued:
            # Polling would lose every race against a busy writer, and a wait in the queue has no timeout.
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                _thread.start_new_thread(self._queue, ())
                self._is_queued = True
        self._waiters += 1
        try:
            self._mutex.wait_for(lambda: not self._is_queued, seconds)
        finally:
            self._waiters -= 1
        error, self._error = self._error, None
        if error:
            raise error
        return self._lock is not None

    def confirm(self) -> None:
        if self._lock:
            self._lock.confirm()

    def end(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def _acquire(self, wait: bool) -> locks.Lock | None:
        lock = locks.Lock(self._target, locks.FCNTL)
        return lock if lock.acquire(wait=wait, patient=True) else None

    def _queue(self) -> None:
        lock = error = None
        try:
            with contextlib.closing(host.HostLock()) as wish:
                wish.acquire(self._wish, shared=True)
                lock = self._acquire(wait=True)
        except OSError as problem:
            error = problem
        with self._mutex:
            self._lock = lock
            self._is_queued, self._error = False, error if self._waiters else None
            if not self._waiters:
                self.end()
            self._mutex.notify_all()


class TurnOfHost(Turn):
    """Shared by the processes of one host. The first gets the lock alone, which shows that no other host has it."""

    plan: locks.Plan | None = None
    _membership: host.HostLock | None = None

    def end(self) -> None:
        if self._lock and self._membership:
            self._membership.close()
        super().end()

    def _acquire(self, wait: bool) -> locks.Lock | None:
        name = f"this host's turn at {self._target}"
        lock = locks.Lock(self._target, locks.FCNTL, self.plan)
        while True:
            with host.exclusive(f"joining {name}"):
                # Asked twice, since the last member may leave, and another host come, in between.
                joins = host.is_held(name) and lock.acquire(shared=True, wait=False) and host.is_held(name)
                if joins or (lock.acquire(wait=False, patient=not wait) and lock.acquire(shared=True)):
                    self._membership = host.HostLock()
                    self._membership.acquire(name, shared=True)
                    return lock
                lock.release()
            if not wait or not self._waiters:
                return None
            runtime.sleep(0.05)

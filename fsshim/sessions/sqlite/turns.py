"""Waiting for fsshim's lock on a database, for as long as SQLite's busy timeout allows."""

from __future__ import annotations

from ... import locks
from ...base import system
from ...filesystem import host


class Turn:
    """One process's hold on the lock. Any thread may take it or end it."""

    def __init__(self, target: str, plan: locks.Plan) -> None:
        self.target, self.plan = target, plan
        self._gate = f"the wish to write {target}"
        self._lock: locks.Lock | None = None

    def is_held(self) -> bool:
        return self._lock is not None and self._lock.mode is not locks.LockMode.FREE

    def is_wanted(self) -> bool:
        """Whether another process of this host is waiting."""
        return host.is_held(self._gate)

    def take(self, seconds: float) -> bool:
        """The next in line holds the gate, which tells the holder to give way."""
        deadline, gate, lock = system.now() + seconds, host.HostLock(), locks.Lock(self.target, locks.FCNTL, self.plan)
        try:
            is_taken = self.is_held()
            if not is_taken and gate.acquire(self._gate, seconds=seconds):
                is_taken = self.is_held()  # by another thread
                if not is_taken:
                    self.end()  # in case that was interrupted
                    if is_taken := self._acquire(lock, deadline):
                        self._lock = lock
            gate.close()
            return is_taken
        except BaseException:
            gate.close()
            lock.release() if self._lock is not lock else None
            raise

    def confirm(self) -> None:
        if self._lock and self.is_held():
            self._lock.confirm()

    def end(self) -> None:
        if self._lock:
            self._lock.release()

    def _acquire(self, lock: locks.Lock, deadline: float) -> bool:
        return lock.acquire(seconds=max(deadline - system.now(), 0))


class TurnOfHost(Turn):
    """Shared by the processes of one host. The first gets the lock alone, which shows that no other host has it."""

    def __init__(self, target: str, plan: locks.Plan) -> None:
        super().__init__(target, plan)
        self._membership = host.HostLock()

    def end(self) -> None:
        self._membership.close()
        super().end()

    def _acquire(self, lock: locks.Lock, deadline: float) -> bool:
        name = f"this host's turn at {self.target}"
        for _ in system.attempts(max(deadline - system.now(), 0)):
            with host.exclusive(f"joining {name}"):
                # Asked twice, since the last member may leave, and another host come, in between.
                joins = host.is_held(name) and lock.acquire(shared=True, wait=False) and host.is_held(name)
                if joins or (lock.acquire(wait=False, patient=True) and lock.acquire(shared=True)):
                    return self._membership.acquire(name, shared=True)
                lock.release()
        return False

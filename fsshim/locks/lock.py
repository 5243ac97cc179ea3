"""fsshim's lock on a path: the kernel arbitrates within this host, and a lease between hosts."""

from __future__ import annotations

import contextlib
import errno
import sys
import time
from typing import Iterable, Iterator

from ..base import report, runtime, settings, system
from ..base.errors import ignoring
from ..filesystem import host, mounts
from . import caches, choice, claims, leases
from .folder import Unwritable
from .mode import EXCLUSIVE, FREE, LOST, SHARED, LockMode
from .redis import name_of_place

_RENEWALS_PER_LEASE = 6
_LONGEST_POLL_SECONDS = 0.1

# Those that are held, or on their way to it or from it.
active: set[Lock] = set()


class Lock:
    """One holder's lock on a real path. It does not take the kernel's lock on the file itself.

    If `acquire` raises, nothing new is held. If `release` or `leave` is interrupted, it can be called again.
    """

    def __init__(self, path: str, family: str, plan: choice.Plan | None = None, inheritable: bool = False) -> None:
        self.path, self.family = path, family
        self.plan = plan or choice.plan(path, family)
        self.mode = FREE
        self.thread = system.thread_id()
        self._inheritable = inheritable
        self._host = host.HostLock()
        self._lease: leases.Lease | None = None
        self._token = ""
        self._seconds = settings.current().lease
        self._renewed_at = self._warned_after = 0.0
        self._deadline: float | None = None

    def acquire(
        self, shared: bool = False, wait: bool = True, patient: bool = False, seconds: float | None = None
    ) -> bool:
        """Take or convert the lock; a failed conversion keeps what was held. `seconds` limits the wait.

        `patient` is for callers who try only once: it sits out the lease of a holder that looks long dead.
        """
        if self.mode is LOST or (self.mode is FREE and self in active):
            self.release()
        before, wanted = self.mode, LockMode.of(shared)
        if before is wanted or not (self.plan.own or self.plan.kernel):
            self.mode = wanted
            return True
        name = leases.name_of_lock(self.path, self.family)
        self._deadline = None if seconds is None else _now() + seconds
        try:
            if before is FREE:
                self._begin()
            if before is EXCLUSIVE:  # in this order, so that a reader here never meets our exclusive claim
                self.mode = SHARED
                return self._acquire_lease(shared, wait, patient) and self._host.acquire(name, shared, wait)
            if not (self._acquire_here(name, shared, wait) and self._acquire_lease(shared, wait, patient)):
                self._host.acquire(name, shared=True) if before is SHARED else self.release()
                return False
            self.mode = wanted
            if self._lease and before is FREE:
                self._host.acquire(leases.name_of_lease(self.path, self.family, self.plan.backend), shared=True)
                _heartbeat.start()
                caches.renew_file(self.path, self.family)
            return True
        except BaseException:
            if before is FREE:
                self.release()
            elif self.mode is not EXCLUSIVE:
                self._host.acquire(name, shared=True)
            raise

    def release(self) -> None:
        was_held, self.mode = self.mode in (SHARED, EXCLUSIVE), FREE
        try:
            self._end_lease(was_held)
        except BaseException:
            self._end_lease(False)  # or other hosts would wait for a whole lease
            raise
        finally:
            self._host.close()
            active.discard(self)

    def leave(self) -> None:
        """Give up this process's share. The lock ends unless a forked relative has it too."""
        if self._host.inheritable and self.mode is not FREE:
            with self._turn():
                self._host.close(unlock=False)
                if self._lease and host.is_held(self._token):
                    self._lease = None
        self.release()

    def follow(self, path: str) -> None:
        """The file has a new path, so its claim may have one too."""
        lease = self._lease
        if isinstance(lease, claims.FolderLease):
            lease.follow(claims.folder_for(path, self.family))

    def confirm(self) -> None:
        """Raise if the lease was lost, as it can be while a process is stopped."""
        self.renew(patience=self._seconds)
        if self.mode is LOST:
            raise report.error(errno.ENOLCK, "this process lost its lock, and another may have the file", self.path)

    def renew(self, patience: float = 0) -> None:
        """If it is due. `patience` is how long to wait for another thread that is busy with the claim."""
        if not self._is_due():
            return
        try:
            with host.exclusive(f"the claim {self._token}", seconds=patience):
                started, lease = _now(), self._lease
                if lease and self._is_due():
                    if lease.renew():
                        self._renewed_at = started
                    elif host.is_held(self._token):
                        self._report_loss()
                    else:  # a forked relative has unlocked it
                        self._lease = None
        except OSError as error:
            if error.errno is None:
                raise
            is_busy = error.errno in (errno.EBUSY, errno.EDEADLK)
            if _now() - self._renewed_at > self._seconds and (patience or not is_busy):
                self._report_loss()
            elif not is_busy and self._warned_after != self._renewed_at:
                self._warned_after = self._renewed_at
                report.warn(f"could not renew the lock on {self.path}, and keeps trying: {error}")

    def _is_due(self) -> bool:
        is_leased = self._lease is not None and self.mode in (SHARED, EXCLUSIVE)
        return is_leased and _now() - self._renewed_at > self._seconds / _RENEWALS_PER_LEASE

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """Threads take turns with the claim, and so do forked relatives. One that is stuck is not waited for."""
        is_fresh = self.mode is FREE and _now() - self._renewed_at < self._seconds / _RENEWALS_PER_LEASE / 2
        with ignoring():
            if self._lease and (self._host.inheritable or not is_fresh):  # else no renewal can have begun
                return host.exclusive(f"the claim {self._token}", seconds=runtime.PATIENCE_SECONDS)
        return contextlib.nullcontext()

    def _begin(self) -> None:
        active.add(self)
        self._host.inheritable = False
        if self.plan.backend:
            self._token = host.new_token()
            self._host.acquire(self._token)  # for as long as this is held, our claim is alive
        if self.plan.backend == choice.REDIS:
            self._host.acquire(name_of_place(self._token, mounts.mount_of(self.path)))

    def _acquire_here(self, name: str, shared: bool, wait: bool) -> bool:
        if shared or not wait or self.mode is not FREE:
            return self._host.acquire(name, shared, wait, self._time_left())
        # The kernel lets a newcomer overtake those it has yet to wake. The next in line holds this gate shut.
        gate = f"the gate to the {name}"
        granted = self._host.acquire(gate, seconds=self._time_left())
        granted = granted and self._host.acquire(name, seconds=self._time_left())
        self._host.release(gate)
        return granted

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - _now(), 0)

    def _acquire_lease(self, shared: bool, wait: bool, patient: bool) -> bool:
        if self.plan.backend is None:
            return True
        lease = self._lease = self._lease or leases.lease_on(
            self.path, self.family, self.plan.backend, self._token, self._seconds
        )
        holders: list[str] | None = None
        give_up_at = 0.0
        pauses = _pauses()
        while True:
            next(pauses)
            started = _now()
            try:
                with contextlib.nullcontext() if self.mode is FREE else self._turn():
                    if lease.attempt(shared, announce=wait):
                        self._renewed_at = started
                        return True
            except Unwritable as error:
                self._lease = None
                remark = f"has a folder that cannot be written ({error.strerror}); locks in it exclude this host only"
                report.notice(mounts.label(self.path), "locks in an unwritable folder", remark)
                return True
            if self.mode is not FREE:
                self.confirm()  # a lock that was lost cannot be converted, however long we wait
            if holders is None and patient and not wait:
                give_up_at = started + lease.suspect_seconds()
                if give_up_at > started:
                    report.warn(f"the holder of {self.path} looks dead; watching it for {give_up_at - started:.0f} s")
            elif set(lease.holders) - set(holders or ()):
                give_up_at = 0.0  # a name that changes is a sign of life
            if (not wait and _now() >= give_up_at) or self._time_left() == 0:
                return False
            # Waiters slow down together while one holder stays, so that none is outpaced by a newcomer.
            if holders is not None and lease.holders != holders:
                next(pauses := _pauses())
            holders = lease.holders

    def _end_lease(self, was_held: bool) -> None:
        lease = self._lease
        if lease is None:
            return
        try:
            with self._turn():
                was_ours, wanted = lease.release()
            if was_held and not was_ours and host.is_held(self._token):
                self._report_loss()
            if wanted:  # keep this host's lock until the waiting host has had its turn
                system.wait_until(lease.is_taken, 2 * _LONGEST_POLL_SECONDS, longest_pause=0.002)
        except OSError as error:
            if error.errno is None:
                raise
            report.warn(f"could not release the lock on {self.path}, so other hosts wait for its lease: {error}")
        self._lease = None

    def _report_loss(self) -> None:
        if self.mode is not FREE:
            self.mode = LOST
        report.alarm(
            f"LOST THE LOCK on {self.path}: its claim was removed, or not renewed within {self._seconds:g} s, "
            "so another process may have held it too. Raise FSSHIM_LEASE if jobs are paused for longer."
        )


def confirm(paths: Iterable[str]) -> None:
    """Raise if this process has lost any lock on `paths`."""
    wanted = set(paths)
    for lock in list(active):
        if lock.path in wanted:
            lock.confirm()


def renew_all() -> None:
    """The heartbeat. Long work on the timers' thread, or during the exit, has to call it itself."""
    for lock in list(active):
        lock.renew()


def _pauses() -> Iterator[float]:
    return system.attempts(longest_pause=_LONGEST_POLL_SECONDS, jitter=True)


def _now() -> float:
    """A lease also runs while this host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else system.now()


def leave_all() -> None:
    for lock in list(active):
        lock.leave()


def before_fork() -> None:
    for lock in list(active):
        lock._host.inheritable |= lock._inheritable and lock.mode is not FREE


def after_fork_in_child() -> None:
    for lock in list(active):
        if not lock._host.inheritable or lock.mode is FREE:
            active.discard(lock)
            lock.mode, lock._lease = FREE, None
            lock._host.close(unlock=False)


_heartbeat = runtime.Timer(0.15, renew_all, lambda: any(lock._lease for lock in list(active)))

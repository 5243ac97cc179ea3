"""fsshim's lock on a path: the kernel arbitrates within this host, and a lease between hosts."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
import time
from typing import Iterable, Iterator, Protocol

from .. import report, runtime, settings
from ..filesystem import host, mounts
from . import choice, claims
from .folder import Unwritable

_RENEWALS_PER_LEASE = 6
_LONGEST_POLL_SECONDS = 0.1

_held: set[Lock] = set()


class Lease(Protocol):
    """A backend: one holder's claim between hosts."""

    # The claims that the last attempt met. A name that changes is a sign of life.
    holders: list[str]

    def attempt(self, shared: bool, announce: bool) -> bool:
        """Try to take the lock, or to convert it. `announce` asks the holder to give way afterwards."""

    def suspect_seconds(self) -> float:
        """How much longer to watch the holders, if by the clocks they all died long ago."""

    def renew(self) -> bool:
        """Return whether the lock was still ours."""

    def release(self) -> tuple[bool, bool]:
        """Return whether the lock was still ours, and whether another host is waiting for it."""

    def is_taken(self) -> bool: ...


class Lock:
    """One holder's lock on a real path. It does not take the kernel's lock on the file itself."""

    def __init__(self, path: str, family: str, plan: choice.Plan | None = None, inheritable: bool = False) -> None:
        self.path = path
        self.shared: bool | None = None  # None while it is not held
        self.plan = plan or choice.plan(path, family)
        self.lost = False
        self._family = family
        self._inheritable = inheritable
        self._mutex = threading.RLock()
        self._host: host.HostLock | None = None
        self._lease: Lease | None = None
        self._token = ""
        self._seconds = settings.current().lease
        self._renewed_at = 0.0

    def acquire(self, shared: bool = False, wait: bool = True, patient: bool = False) -> bool:
        """Take or convert the lock; a failed conversion keeps what was held.

        `patient` is for callers who try only once: it sits out the lease of a holder that looks long dead.
        """
        if self.lost:
            self.release()
        before = self.shared
        if before == shared or not (self.plan.own or self.plan.kernel):
            self.shared = shared
            return True
        mount = mounts.mount_of(self.path)
        name = f"{self._family} lock on {mount.relative(self.path)} of device {mount.device}"
        here = self._host = self._host or host.HostLock()
        granted = False
        try:
            if before is None:
                self._token, self.lost = host.new_token(), False
                here.acquire(self._token)  # for as long as this is held, our claim is alive
            if before is False:  # in this order, so that a reader here never meets our exclusive claim
                granted = self._acquire_afar(shared, wait, patient) and here.acquire(name, shared, wait)
            else:
                granted = self._acquire_here(here, name, shared, wait) and self._acquire_afar(shared, wait, patient)
        finally:
            if granted:
                self.shared = shared
                _held.add(self)
            elif before is None:
                self.release()
            else:
                here.acquire(name, before)
        if granted and self._lease:
            _heartbeat.start()
        if granted and before is None and not mount.local:
            mounts.refresh(self.path)  # the last holder may have been on another host
        return granted

    def release(self) -> None:
        with self._turn():
            was_held, self.shared = self.shared is not None, None
            lease, self._lease = self._lease, None
            try:
                if lease:
                    self._end(lease, was_held)
            finally:
                if self._host:
                    self._host.close()
                    self._host = None
                _held.discard(self)

    def leave(self) -> None:
        """Give up this process's share. The lock ends unless a forked relative has it too."""
        with self._turn():
            if self._host and self._host.inheritable:
                self._host.close(unlock=False)
                self._host = None
                if host.is_held(self._token):
                    self._lease = None
            self.release()

    def follow(self, path: str) -> None:
        """The file has a new path, so its claim may have one too."""
        with self._mutex:
            if isinstance(self._lease, claims.FolderLease):
                self._lease.follow(claims.folder_for(path, self._family))

    def confirm(self) -> None:
        """Raise if the lease was lost, as it can be while a process is stopped."""
        self.renew()
        if self.lost:
            raise report.error(errno.ENOLCK, "this process lost its lock, and another may have the file", self.path)

    def renew(self) -> None:
        if _now() - self._renewed_at < self._seconds / _RENEWALS_PER_LEASE:
            return
        with self._turn():
            started = _now()
            if not self._lease or self.shared is None or self.lost:
                return
            try:
                renewed = self._lease.renew()
            except OSError:
                if _now() - self._renewed_at < self._seconds:
                    return  # there is time to try again
                renewed = False
            if renewed:
                self._renewed_at = started
            elif host.is_held(self._token):  # else a forked relative has unlocked it
                self._report_loss()
            else:
                self._lease = None

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Threads take turns with the claim, and so do forked relatives."""
        with self._mutex:
            if self._lease and self._host and self._host.inheritable:
                with host.exclusive(f"the claim {self._token}"):
                    yield
            else:
                yield

    def _acquire_here(self, here: host.HostLock, name: str, shared: bool, wait: bool) -> bool:
        if shared or not wait or self.shared is not None:
            return here.acquire(name, shared, wait)
        # The kernel lets a newcomer overtake those it has yet to wake. The next in line holds this gate shut.
        here.acquire(f"the gate to the {name}")
        try:
            return here.acquire(name)
        finally:
            here.release(f"the gate to the {name}")

    def _acquire_afar(self, shared: bool, wait: bool, patient: bool) -> bool:
        if self.plan.backend is None:
            return True
        lease = self._lease = self._lease or self._new_lease()
        holders: list[str] | None = None
        give_up_at = changed_at = 0.0
        while True:
            started = _now()
            try:
                with self._turn():
                    if lease.attempt(shared, announce=wait):
                        self._renewed_at = started
                        return True
            except Unwritable as error:
                self._lease = None
                remark = f"has a folder that cannot be written ({error.strerror}); locks in it exclude this host only"
                report.fallback(mounts.mount_of(self.path).point, "locks in an unwritable folder", remark)
                return True
            if self.shared is not None:
                self.confirm()  # a lock that was lost cannot be converted, however long we wait
            if holders is None and patient and not wait:
                give_up_at = started + lease.suspect_seconds()
                if give_up_at > started:
                    report.warn(f"the holder of {self.path} looks dead; watching it for {give_up_at - started:.0f} s")
            elif set(lease.holders) - set(holders or ()):
                give_up_at = 0.0  # a sign of life
            if not wait and _now() >= give_up_at:
                return False
            if lease.holders != holders:
                holders, changed_at = lease.holders, started
            # Waiters slow down together while one holder stays, so that none is outpaced by a newcomer.
            pause = min(0.002 + (started - changed_at) / 10, _LONGEST_POLL_SECONDS)
            runtime.sleep(pause * (0.5 + os.urandom(1)[0] / 512))

    def _new_lease(self) -> Lease:
        if self.plan.backend == choice.REDIS:
            from .redis import RedisLease

            return RedisLease(self.path, self._family, self._token, self._seconds)
        return claims.FolderLease(claims.folder_for(self.path, self._family), self._token, self._seconds)

    def _end(self, lease: Lease, was_held: bool) -> None:
        try:
            was_ours, wanted = lease.release()
            if was_held and not was_ours and not self.lost and host.is_held(self._token):
                self._report_loss()
            # Stand back, with this host's lock still in hand, until the waiting host has had its turn.
            give_up_at = _now() + 2 * _LONGEST_POLL_SECONDS
            while wanted and _now() < give_up_at and not lease.is_taken():
                runtime.sleep(0.002)
        except OSError as error:
            report.warn(f"could not release the lock on {self.path}, so other hosts wait for its lease: {error}")

    def _report_loss(self) -> None:
        self.lost = True
        report.alarm(
            f"LOST THE LOCK on {self.path}: its claim was removed, or not renewed within {self._seconds:g} s, "
            "so another process may have held it too. Raise FSSHIM_LEASE if jobs are paused for longer."
        )


@contextlib.contextmanager
def holding(paths: Iterable[str], wait: bool = True, dry_run: bool = False) -> Iterator[None]:
    """Hold the PUBLISH locks on `paths`. Everybody takes them in one order. A dry run only looks at lock files."""
    with contextlib.ExitStack() as stack:
        for path in sorted(set(paths)):
            stack.enter_context(host.not_reentered(path))
            lock = Lock(path, choice.PUBLISH)
            is_taken = False
            if dry_run and lock.plan.backend == choice.FILES:
                lock.plan = lock.plan._replace(backend=None)
                is_taken = claims.FolderLease(claims.folder_for(path, choice.PUBLISH)).has_live_claims()
            if is_taken or not lock.acquire(wait=wait, patient=True):
                raise report.error(errno.EAGAIN, "another process is writing it", path)
            stack.callback(lock.release)
        yield


def confirm(paths: Iterable[str]) -> None:
    """Raise if this process has lost any lock on `paths`."""
    wanted = set(paths)
    for lock in list(_held):
        if lock.path in wanted:
            lock.confirm()


def renew_all() -> None:
    """The heartbeat. Long work during the exit, when no thread runs, has to call it itself."""
    for lock in list(_held):
        lock.renew()


def _now() -> float:
    """A lease also runs while this host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.monotonic()


def _leave_all() -> None:
    for lock in list(_held):
        lock.leave()


def _before_fork() -> None:
    for lock in list(_held):
        here = lock._host
        if here and lock._inheritable and lock.shared is not None:
            here.inheritable = True


def _in_child() -> None:
    for lock in list(_held):
        lock._mutex = threading.RLock()
        if not (lock._host and lock._host.inheritable):
            _held.discard(lock)
            lock.shared = lock._lease = lock._host = None
    if any(lock._lease for lock in _held):
        _heartbeat.start()


_heartbeat = runtime.Timer(0.15, renew_all, lambda: _held)
runtime.at_exit(runtime.RELEASE, _leave_all)
runtime.at_fork(_in_child, before=_before_fork)

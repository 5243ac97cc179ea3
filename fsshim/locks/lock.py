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
from . import caches, choice, claims
from .folder import Unwritable
from .redis import RedisLease, name_of_place

_RENEWALS_PER_LEASE = 6
_LONGEST_POLL_SECONDS = 0.1

# Those that are held, or on their way to it or from it.
_active: set[Lock] = set()


class Lock:
    """One holder's lock on a real path. It does not take the kernel's lock on the file itself.

    If `acquire` raises, nothing new is held. If `release` or `leave` is interrupted, it can be called again.
    """

    def __init__(self, path: str, family: str, plan: choice.Plan | None = None, inheritable: bool = False) -> None:
        self.path, self.family = path, family
        self.plan = plan or choice.plan(path, family)
        self.shared: bool | None = None  # None while it is not held
        self.lost = False
        self.thread = system.thread_id()
        self._inheritable = inheritable
        self._host = host.HostLock()
        self._lease: claims.FolderLease | RedisLease | None = None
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
        if self.lost or (self.shared is None and self in _active):
            self.release()
        before = self.shared
        if before == shared or not (self.plan.own or self.plan.kernel):
            self.shared = shared
            return True
        name = _name_on_this_host(self.path, self.family)
        self._deadline = None if seconds is None else _now() + seconds
        try:
            if before is None:
                self._begin()
            if before is False:  # in this order, so that a reader here never meets our exclusive claim
                self.shared = True
                return self._acquire_afar(shared, wait, patient) and self._host.acquire(name, shared, wait)
            if not (self._acquire_here(name, shared, wait) and self._acquire_afar(shared, wait, patient)):
                self._host.acquire(name, shared=True) if before else self.release()
                return False
            self.shared = shared
            if self._lease and before is None:
                self._host.acquire(f"a {self.plan.backend} lease for the {name}", shared=True)
                _heartbeat.start()
                caches.renew_file(self.path, self.family)
            return True
        except BaseException:
            self.release() if before is None else self.shared and self._host.acquire(name, shared=True)
            raise

    def release(self) -> None:
        was_held, self.shared = self.shared is not None, None
        try:
            self._end_lease(was_held)
        except BaseException:
            self._end_lease(False)  # or other hosts would wait for a whole lease
            raise
        finally:
            self._host.close()
            _active.discard(self)

    def leave(self) -> None:
        """Give up this process's share. The lock ends unless a forked relative has it too."""
        if self._host.inheritable and self.shared is not None:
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
        if self.lost:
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
        is_leased = self._lease is not None and self.shared is not None and not self.lost
        return is_leased and _now() - self._renewed_at > self._seconds / _RENEWALS_PER_LEASE

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """Threads take turns with the claim, and so do forked relatives. One that is stuck is not waited for."""
        is_fresh = self.shared is None and _now() - self._renewed_at < self._seconds / _RENEWALS_PER_LEASE / 2
        with ignoring():
            if self._lease and (self._host.inheritable or not is_fresh):  # else no renewal can have begun
                return host.exclusive(f"the claim {self._token}", seconds=runtime.PATIENCE_SECONDS)
        return contextlib.nullcontext()

    def _begin(self) -> None:
        _active.add(self)
        self.lost = self._host.inheritable = False
        if self.plan.backend:
            self._token = host.new_token()
            self._host.acquire(self._token)  # for as long as this is held, our claim is alive
        if self.plan.backend == choice.REDIS:
            self._host.acquire(name_of_place(self._token, mounts.mount_of(self.path)))

    def _acquire_here(self, name: str, shared: bool, wait: bool) -> bool:
        if shared or not wait or self.shared is not None:
            return self._host.acquire(name, shared, wait, self._time_left())
        # The kernel lets a newcomer overtake those it has yet to wake. The next in line holds this gate shut.
        gate = f"the gate to the {name}"
        granted = self._host.acquire(gate, seconds=self._time_left())
        granted = granted and self._host.acquire(name, seconds=self._time_left())
        self._host.release(gate)
        return granted

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - _now(), 0)

    def _acquire_afar(self, shared: bool, wait: bool, patient: bool) -> bool:
        if self.plan.backend is None:
            return True
        lease = self._lease = self._lease or _lease_on(
            self.path, self.family, self.plan.backend, self._token, self._seconds
        )
        holders: list[str] | None = None
        give_up_at = changed_at = 0.0
        while True:
            started = _now()
            try:
                with contextlib.nullcontext() if self.shared is None else self._turn():
                    if lease.attempt(shared, announce=wait):
                        self._renewed_at = started
                        return True
            except Unwritable as error:
                self._lease = None
                remark = f"has a folder that cannot be written ({error.strerror}); locks in it exclude this host only"
                report.fallback(mounts.label(self.path), "locks in an unwritable folder", remark)
                return True
            if self.shared is not None:
                self.confirm()  # a lock that was lost cannot be converted, however long we wait
            if holders is None and patient and not wait:
                give_up_at = started + lease.suspect_seconds()
                if give_up_at > started:
                    report.warn(f"the holder of {self.path} looks dead; watching it for {give_up_at - started:.0f} s")
            elif set(lease.holders) - set(holders or ()):
                give_up_at = 0.0  # a name that changes is a sign of life
            if (not wait and _now() >= give_up_at) or self._time_left() == 0:
                return False
            if lease.holders != holders:
                holders, changed_at = lease.holders, started
            # Waiters slow down together while one holder stays, so that none is outpaced by a newcomer.
            pause = min(0.002 + (started - changed_at) / 10, _LONGEST_POLL_SECONDS)
            system.sleep(pause * (0.5 + system.urandom(1)[0] / 512))

    def _end_lease(self, was_held: bool) -> None:
        lease = self._lease
        if lease is None:
            return
        try:
            with self._turn():
                was_ours, wanted = lease.release()
            if was_held and not was_ours and not self.lost and host.is_held(self._token):
                self._report_loss()
            # Stand back, with this host's lock still in hand, until the waiting host has had its turn.
            give_up_at = _now() + 2 * _LONGEST_POLL_SECONDS
            while wanted and _now() < give_up_at and not lease.is_taken():
                system.sleep(0.002)
        except OSError as error:
            if error.errno is None:
                raise
            report.warn(f"could not release the lock on {self.path}, so other hosts wait for its lease: {error}")
        self._lease = None

    def _report_loss(self) -> None:
        self.lost = True
        report.alarm(
            f"LOST THE LOCK on {self.path}: its claim was removed, or not renewed within {self._seconds:g} s, "
            "so another process may have held it too. Raise FSSHIM_LEASE if jobs are paused for longer."
        )


@contextlib.contextmanager
def holding(paths: Iterable[str], wait: bool = True, dry_run: bool = False) -> Iterator[None]:
    """Hold the PUBLISH locks on `paths`. Everybody takes them in one order. A dry run only looks at lock files."""
    locks = [Lock(path, choice.PUBLISH) for path in sorted(set(paths))]
    try:
        try:
            for lock in locks:
                _take_for_publishing(lock, wait, dry_run)
            yield
        finally:
            _release(locks)
    except BaseException:  # which may have come in the middle of that
        _release(locks)
        raise


def _take_for_publishing(lock: Lock, wait: bool, dry_run: bool) -> None:
    if any((other.path, other.family, other.thread) == (lock.path, lock.family, lock.thread) for other in {*_active}):
        # A signal handler or finalizer would wait for ever on the code that it interrupted.
        raise report.error(errno.EDEADLK, f"this thread is already busy with {lock.path}")
    is_taken = False
    if dry_run and lock.plan.backend == choice.FILES:
        lock.plan = lock.plan._replace(backend=None)
        is_taken = claims.FolderLease(claims.folder_for(lock.path, choice.PUBLISH)).has_live_claims()
    if is_taken or not lock.acquire(wait=wait, patient=True):
        raise report.error(errno.EAGAIN, "another process is writing it", lock.path)


def _release(locks: list[Lock]) -> None:
    for lock in reversed(locks):
        lock.release()


def confirm(paths: Iterable[str]) -> None:
    """Raise if this process has lost any lock on `paths`."""
    wanted = set(paths)
    for lock in list(_active):
        if lock.path in wanted:
            lock.confirm()


def is_lost_on_this_host(path: str) -> bool:
    """Whether any process here, a stopped one too, counts on a lock on `path` that other hosts no longer respect."""
    for family in (choice.FLOCK, choice.FCNTL):
        for backend in (choice.FILES, choice.REDIS):
            name = f"a {backend} lease for the {_name_on_this_host(path, family)}"
            if host.is_held(name) and not _lease_on(path, family, backend).is_held_on_this_host():
                return host.is_held(name)  # it may have been released this instant
    return False


def _name_on_this_host(path: str, family: str) -> str:
    mount = mounts.mount_of(path)
    return f"{family} lock on {mount.relative(path)} of device {mount.device}"


def _lease_on(
    path: str, family: str, backend: str, token: str = "", seconds: float = 0
) -> claims.FolderLease | RedisLease:
    if backend == choice.REDIS:
        return RedisLease(path, family, token, seconds)
    return claims.FolderLease(claims.folder_for(path, family), token, seconds)


def renew_all() -> None:
    """The heartbeat. Long work on the timers' thread, or during the exit, has to call it itself."""
    for lock in list(_active):
        lock.renew()


def _now() -> float:
    """A lease also runs while this host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else system.now()


def leave_all() -> None:
    for lock in list(_active):
        lock.leave()


def before_fork() -> None:
    for lock in list(_active):
        lock._host.inheritable |= lock._inheritable and lock.shared is not None


def after_fork_in_child() -> None:
    for lock in list(_active):
        if not lock._host.inheritable or lock.shared is None:
            _active.discard(lock)
            lock.shared = lock._lease = None
            lock._host.close(unlock=False)


_heartbeat = runtime.Timer(0.15, renew_all, lambda: any(lock._lease for lock in list(_active)))

"""One lock call on a mount: for the kernel alone, for fsshim's lock, for both, or refused."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import posix
import time
from typing import Callable, Iterator, TypeVar

from ... import locks, report, runtime
from ...filesystem import descriptors, mounts
from ...locks import FCNTL, FLOCK
from ...staging import attaching
from .. import handles, opening
from . import kernel, table

Result = TypeVar("Result")

# A holder may have closed its descriptor and not yet have noticed.
_GRACE_SECONDS = 3 * table.LOOK_SECONDS
_REFUSALS_IN_A_ROW = 5

_refusals: dict[str, int] = {}


def call(family: str, descriptor: int, located: str | None, operation: int, native: kernel.Native) -> None:
    """One flock, or one lockf of the whole file. `located` is None for a copy, and `operation` a valid one."""
    table.sweep()
    path = located or _target_of(descriptor)
    hold = table.find(family, descriptor, path)
    path = hold.path if hold else path
    if path is None:
        return native(descriptor, operation)
    descriptors.tag_of(descriptor)  # EBADF for O_PATH, as from the kernel
    with _ending_retries(path):
        plan = hold.lock.plan if hold else locks.plan(path, family)
        if operation & fcntl.LOCK_UN:
            if not hold:
                return native(descriptor, operation) if plan.kernel else None
            with table.using(descriptor, path, family, plan, native) as hold, hold.mutex:
                return hold.unlock(descriptor)
        if family == FCNTL:
            _check_open_mode(descriptor, operation)
        if not plan.own and not hold and located:
            try:
                return native(descriptor, operation) if plan.kernel else None
            except OSError as error:
                if not kernel.is_open_mode_rule(error, family, path):
                    raise
        with table.using(descriptor, path, family, plan, native) as hold:
            if not hold.mutex.acquire(blocking=not operation & fcntl.LOCK_NB):
                raise _error(errno.EAGAIN)
            try:
                _lock(hold, descriptor, operation, is_copy=not located)
            finally:
                hold.mutex.release()


def call_on_range(descriptor: int, located: str | None, native: Callable[[], Result], granted: Result) -> Result:
    """fsshim's lock covers whole files. Anything else is for the kernel to honour, or is refused."""
    table.sweep()
    path = located or _target_of(descriptor)
    if path is None:
        return native()
    plan = locks.plan(path, FCNTL)
    if not plan.kernel and not plan.own:
        return granted
    mount = mounts.mount_of(path).point
    if not plan.kernel or not located or table.find(FCNTL, descriptor, path):
        what = "byte ranges, F_GETLK and F_OFD locks"
        raise report.error(errno.ENOLCK, f"{what} cannot be served for this file on {mount}; lock it whole", path)
    if plan.backend:
        report.fallback(mount, "byte ranges", "locks byte ranges on this host only; lock whole files to reach others")
    return native()


def is_whole_file(descriptor: int, length: int, start: int, whence: int) -> bool:
    at_start = whence == os.SEEK_SET or (whence == os.SEEK_CUR and posix.lseek(descriptor, 0, os.SEEK_CUR) == 0)
    return at_start and length == start == 0


def _target_of(descriptor: int) -> str | None:
    staged = attaching.target_of(mounts.descriptor_path(descriptor))
    return staged[1] if staged else None


def _lock(hold: table.Hold, descriptor: int, operation: int, is_copy: bool) -> None:
    shared, wait = bool(operation & fcntl.LOCK_SH), not operation & fcntl.LOCK_NB
    if hold.lock.shared == shared and not hold.lock.lost:
        return
    if hold.lock.lost or (hold.lock.shared and hold.family == FLOCK):
        hold.lock.release()  # as the kernel does, so that two upgrades cannot wait for each other
    before = hold.lock.shared
    hold.copy = opening.copy_behind(descriptor) if is_copy else None
    hold.publish()
    with contextlib.ExitStack() as stack:
        if before and wait:
            upgrade = locks.Lock(hold.path, "upgrade", hold.lock.plan)
            if not upgrade.acquire(wait=False):
                raise _error(errno.EDEADLK)
            stack.callback(upgrade.release)
        if hold.kernel:
            hold.kernel.lock(descriptor, operation, is_copy)
        try:
            _lock_own(hold.lock, shared, wait)
            if before is None and hold.lock.plan.own:
                opening.catch_up(descriptor, hold.path)
            hold.attach(descriptor)
        except BaseException:
            if before is None:
                hold.lock.release()
            if hold.kernel and before is None:
                hold.kernel.unlock(descriptor)
            elif hold.kernel and before:
                hold.kernel.lock(descriptor, fcntl.LOCK_SH, is_copy)
            raise


def _lock_own(lock: locks.Lock, shared: bool, wait: bool) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while True:
        is_last_try = time.monotonic() > deadline
        if lock.acquire(shared, wait):
            return
        if is_last_try:
            raise _error(errno.EAGAIN)
        runtime.sleep(table.LOOK_SECONDS)


@contextlib.contextmanager
def _ending_retries(path: str) -> Iterator[None]:
    """Older portalocker and filelock take any OSError for a busy lock, and would try again for an hour or for ever."""
    count = _refusals.pop(path, 0) + 1
    try:
        yield
    except locks.Refused as error:
        if count == _REFUSALS_IN_A_ROW:
            raise RuntimeError(f"gave up on a lock that was refused {count} times in a row: {error}") from None
        _refusals[path] = count
        raise


def _check_open_mode(descriptor: int, operation: int) -> None:
    refused = os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == refused and not handles.is_readable(descriptor):
        raise _error(errno.EBADF)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))

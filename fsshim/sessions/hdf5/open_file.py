"""One open HDF5 file: its lock, its copy if it needs one, and its end."""

from __future__ import annotations

import errno
import os
import re
import threading
from typing import Any, Callable, Protocol, TypeVar

from ... import locks
from ...base import report, system
from ...base.errors import is_failed_call
from ...base.pathnames import dirname, join, split
from ...copies import entries, transactions
from ...copies.transactions import CopyReader, FileTransaction, FolderTransaction, needs_staging
from ...filesystem import descriptors, mounts, probe, scratch
from ..base import Session

LOCKING_VARIABLE = "HDF5_USE_FILE_LOCKING"
# With less scratch space than this left, writes have failed, though HDF5 may close the file without a word.
_FULL_DISK_BYTES = 64 << 10
# How the libraries say that HDF5 failed. Any other exception comes from a signal handler.
_FAILURES = ("OSError", "RuntimeError", "ValueError", "HDF5ExtError")

Result = TypeVar("Result")


class Handle(Protocol):
    """The library's own hold on a file. It must not keep the file open."""

    def is_open(self) -> bool: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class Members(FolderTransaction):
    """A transaction for the files beside `target` whose names match `members`. `local` stands for the folder."""

    _has_begun = False

    def __init__(self, target: str, members: str) -> None:
        remark = "cannot take a library's own way of writing or locking; its files are used through local copies"
        report.fallback(mounts.label(target), "staging", remark)
        super().__init__(dirname(target))
        try:
            for name in filter(re.compile(members).fullmatch, system.listdir(self.target)):
                self.fetch(name)
        except BaseException:
            self.discard(keep=False)
            raise

    def commit(self) -> dict[str, str]:
        """It may be repeated after an interruption, when a copy that is gone must not count as deleted members."""
        is_repeated, self._has_begun = self._has_begun, True
        return {} if is_repeated and not self._entry.read() else super().commit()


class OpenFile(Session):
    """All the opens of one file by one library in this process."""

    tick_seconds = 0.25

    def __init__(self, target: str, writing: bool, mutex: Any, is_thread_safe: bool) -> None:
        super().__init__(target, mutex)
        self.writing, self._is_thread_safe = writing, is_thread_safe
        self.plan = locks.Plan(kernel=True, own=False)
        self.staged: CopyReader | Members | None = None
        # The copy is an empty file that stands in for a missing one, so the library must overwrite it.
        self.is_fresh = False
        # The library's own lock would fail on the mount.
        self.flock_fails = False
        self.handles: list[Handle] = []
        self._lock: locks.Lock | None = None
        self._is_spread = False

    @property
    def local(self) -> str | None:
        """What the library is to open in place of the target."""
        if isinstance(self.staged, Members):
            return join(self.staged.local, split(self.target)[1])
        return self.staged.local if self.staged else None

    @property
    def folder(self) -> str | None:
        return self.staged.folder if isinstance(self.staged, CopyReader) else None

    def prepare(self, flags: int, lock: bool = True, version: str | None = None, members: str | None = None) -> None:
        """`version` is that of an HDF5 whose locking cannot be turned off.

        `members` is a pattern for the names that make up the file, if a driver spreads it over several.
        """
        target, self._is_spread = self.target, bool(members)
        if self.writing:
            transactions.ask_once(target, "flock", "append")
        self.plan = (locks.plan if self.writing else locks.reader_plan)(target, locks.FLOCK)
        if lock and self.plan.own and not locks_are_declined():
            self._lock = locks.Lock(target, locks.FLOCK, self.plan)
            if not self._lock.acquire(shared=not self.writing, wait=False, patient=True):
                reason = f"unable to lock file, errno = {errno.EAGAIN}: another process has it open"
                raise report.error(errno.EAGAIN, reason, target)
        fails = version is not None and not self.plan.kernel and flock_stops(target, version)
        if not self.writing:
            self.staged = transactions.reader_of(target)
        elif members and (fails or needs_staging(target)):
            self.staged = Members(target, members)
        elif fails or needs_staging(target):
            self.staged = FileTransaction(target, flags)
            self.is_fresh = bool(flags & os.O_CREAT) and not system.stat(self.staged.local).st_size
        self.flock_fails = fails and not self.staged
        if fails and self.writing:
            remark = "has no flock, which this library insists on; its files are written locally and then copied"
            report.fallback(mounts.label(target), "staging", remark)

    def is_native(self) -> bool:
        """Whether the mount gives the library all it needs, so that there is nothing to follow."""
        return not self.staged and self.plan.kernel and not self.plan.own

    def has_name(self, target: str, folder: str | None) -> bool:
        """Whether an open of `target`, whose copy is in `folder`, would reach this file. It sends no request."""
        if self.folder or folder:
            return self.folder == folder
        return bool(self.staged or self._is_spread or descriptors.own_users(target, self.writing))

    def has_descriptor(self) -> bool:
        """Whether this process still has it open, which is asked when the library's own objects are gone."""
        return bool(descriptors.own_users(dirname(self.local) if self.local else self.target, self.writing))

    def flushed(self, is_minor: bool = False) -> None:
        """The library has flushed it. See FileTransaction.flush."""
        if isinstance(self.staged, FileTransaction):
            self._require_room()
            self.staged.flush(self._flush, is_minor)

    def close(self, call: Callable[[], Result]) -> Result:
        """`call` closes a handle. If the library fails in that, the mount keeps what it has."""
        with self.mutex:
            try:
                result = call()
            except Exception as error:
                if is_failed_call(error) or type(error).__name__ in _FAILURES:
                    self.abandon()
                    self._require_room()
                raise
            # An error in an exit handler is printed, but does not reach the job's status.
            self.end_if_closed() if threading.main_thread().is_alive() else self.collect()
            return result

    def end_if_closed(self) -> bool:
        if self.is_listed() and not any(handle.is_open() for handle in self.handles):
            self._end()
        return not self.is_listed()

    def collect(self, may_flush: bool = False) -> None:
        """Publish it if the job has dropped it, or if a flush that was put off is due. It never waits for the job."""

        def work() -> None:
            staged = self.staged if isinstance(self.staged, FileTransaction) else None
            if not self.handles or (staged and staged.is_locked()) or self.end_if_closed():
                return
            if staged and may_flush and staged.is_flush_due():
                self._flush()
                self.flushed()

        self.run_unattended(work)

    def tick(self) -> None:
        self.collect(may_flush=self._is_thread_safe)

    def before_child(self) -> None:
        self.tick()

    def flush_at_exit(self) -> None:
        if self.writing:
            self.run_unattended(lambda: self._close_at_exit(is_abrupt=False), wait=True)

    def finish(self) -> None:
        if self.writing:
            self.run_unattended(lambda: self._close_at_exit(is_abrupt=True), wait=True)
        else:  # it is left open, for daemon threads that still use it
            self._end()

    def after_fork_in_child(self) -> None:
        """The child shares the file, as it would on a disk."""

    def _close_at_exit(self, is_abrupt: bool) -> None:
        """os._exit `is_abrupt`: a close then would spoil the file for a forked relative that goes on."""
        if isinstance(self.staged, FileTransaction):
            if is_abrupt and (not self.staged.is_own() or self.staged.hand_over(is_whole=False)):
                return None
        elif self.is_inherited() or (is_abrupt and not self.staged):
            return None
        try:
            for handle in self.handles:
                if self.is_listed() and handle.is_open():
                    self.close(handle.close)
        except Exception as error:
            if is_failed_call(error) or type(error).__name__ not in _FAILURES:
                raise
            raise report.error(errno.EIO, f"the library could not close it: {error}", self.target) from error
        return self._end()

    def abandon(self, keep: bool = True) -> None:
        """Publish nothing. With `keep`, what was written stays in scratch, and is named."""
        if self.staged and self._is_ours_to_end():
            self.staged.discard(keep and self.writing)
        self.forget()

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def _end(self) -> None:
        """Publish and unlock. An interruption leaves the file on the list, and a failure does not."""
        try:
            if not self.writing:
                return self.abandon(keep=False)
            if self.staged and self._is_ours_to_end():
                self._require_room(abandon=True)
                self.staged.commit()
        except OSError as error:
            if is_failed_call(error):
                self.forget()
            raise
        return self.forget()

    def _is_ours_to_end(self) -> bool:
        """A file's own transaction knows what to do in a forked child."""
        return self.is_listed() and bool(self.folder or not self.is_inherited())

    def forget(self) -> None:
        self.unlock()
        super().forget()

    def _flush(self) -> None:
        for handle in self.handles:
            if handle.is_open():
                handle.flush()

    def _require_room(self, abandon: bool = False) -> None:
        if self.local and self.writing and scratch.free_bytes() < _FULL_DISK_BYTES:
            if abandon:
                self.abandon()
            raise report.explained(entries.no_room(self.target), f"what was written is kept in {self.local}")


def locks_are_declined() -> bool:
    return os.environ.get(LOCKING_VARIABLE) in ("FALSE", "0")


def flock_stops(target: str, version: str) -> bool:
    """Whether that HDF5, left to itself, would fail on its lock. From 1.10.7 and 1.12.1 on, it forgives ENOSYS."""
    answer = probe.ask(target, ["flock"])["flock"]
    if answer.works is not False or locks_are_declined():
        return False
    number = tuple(map(int, re.findall(r"\d+", version)))
    forgives = number >= (1, 12, 1) or (1, 10, 7) <= number < (1, 11)
    is_lustre = answer.source == "known" and mounts.mount_of(target).type == "lustre"
    is_enosys = is_lustre or answer.errno == errno.ENOSYS
    return not (forgives and is_enosys) or os.environ.get(LOCKING_VARIABLE) in ("TRUE", "1")

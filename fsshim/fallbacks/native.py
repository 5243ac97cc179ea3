"""Files that a native library opens by name, locks with flock and writes in place, as HDF5 does.

Each is locked for the library, staged if need be, and published when the library's last handle has gone.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import threading
from typing import Any, Callable, Iterator, Protocol

from .. import report
from . import lifecycle, locks
from .staging import entries, pending
from .staging.library import StagedFile, StagedGroup, needs_staging

# What an open does, by the first letter of its mode. "r+" is UPDATE.
READ, UPDATE = os.O_RDONLY, os.O_RDWR
FLAGS = {
    "r": READ,
    "a": UPDATE | os.O_CREAT,
    "w": UPDATE | os.O_CREAT | os.O_TRUNC,
    "x": UPDATE | os.O_CREAT | os.O_EXCL,
}


class Handle(Protocol):
    """The library's own hold on a file. It must not keep the file open."""

    def is_open(self) -> bool: ...
    def close(self) -> None: ...


class Library:
    """The open files of one library. `mutex` is held for all work on them."""

    def __init__(self, mutex: Any = None) -> None:
        self.mutex = mutex or threading.RLock()
        self.files: dict[object, OpenFile] = {}
        self._timer = lifecycle.Ticker(0.25, self.collect, lambda: self.files)
        lifecycle.deferred_hooks.append(self.collect)
        lifecycle.exit_hooks.append(self._close_all)
        # A child must not inherit the mutex from a timer that it does not have.
        os.register_at_fork(
            before=self.mutex.acquire,
            after_in_parent=self.mutex.release,
            after_in_child=getattr(self.mutex, "_at_fork_reinit", self.mutex.release),
        )

    @contextlib.contextmanager
    def opening(self, target: str, name: Any, flags: int, **options: Any) -> Iterator[OpenFile]:
        """Open the file in the block, and add the result to its `handles`. For `options`, see OpenFile.prepare."""
        with self.mutex:
            with report.naming(name):
                file = self._already_open(target, flags)
            if file:
                file.is_fresh = False
                yield file  # the library knows which opens go together
                return
            file = OpenFile(target, flags != READ)
            try:
                with report.naming(name):
                    file.prepare(flags, **options)
                yield file
            except BaseException:
                file.end(failed=True)
                raise
            if not file.is_native():
                file.key = _identity(target)
                self.files[file.key] = file
                self._timer.start()

    def closed(self, file: OpenFile) -> bool:
        """A handle was closed. If it was the last, publish, unlock and return True."""
        with self.mutex:
            if any(handle.is_open() for handle in file.handles):
                return False
            if self.files.get(file.key) is file:
                del self.files[file.key]
                file.end()
            return True

    def failed(self, file: OpenFile) -> None:
        """The library could not close it, perhaps for want of scratch space. The mount keeps what it has."""
        with self.mutex:
            if self.files.get(file.key) is file:
                self.files.pop(file.key).end(failed=True)

    def collect(self, file: OpenFile | None = None) -> None:
        """Deal with files that were dropped without a close. A failure waits for the next use, or the exit."""
        with self.mutex:
            for dropped in [file] if file else list(self.files.values()):
                try:
                    self.closed(dropped)
                except OSError as error:
                    pending.failures[dropped.target] = error

    def _already_open(self, target: str, flags: int) -> OpenFile | None:
        for file in [file for file in self.files.values() if file.target == target]:
            if not self.closed(file) and file.key != _identity(target):
                file.lock.release()  # it was deleted or replaced, and the name is another file's now
        found = self.files.get(_identity(target))
        if not found or self.closed(found):
            return None
        if flags != READ and not found.writing and (found.staged or needs_staging(target)):
            # HDF5 refuses this too, but first opens the file on the mount for writing.
            raise OSError(f"Unable to open {target} for writing (file is already open for read-only)")
        return found

    def _close_all(self) -> bool:
        succeeded = True
        with self.mutex:
            for file in [file for file in self.files.values() if file.writing and file.process == os.getpid()]:
                try:
                    for handle in file.handles:
                        if handle.is_open():
                            handle.close()
                    self.closed(file)
                except Exception as error:  # whatever the library raises, the other files still get their turn
                    report.alarm(f"could not finish {file.target}: {error}")
                    succeeded = False
            for file in list(self.files.values()):
                if not file.writing:
                    self.files.pop(file.key).end()
        return succeeded


class OpenFile:
    """All the opens of one file by one library in this process."""

    def __init__(self, target: str, writing: bool) -> None:
        self.target = target
        self.writing = writing
        self.process = os.getpid()
        self.plan = locks.plan(target, locks.FLOCK)
        self.lock = locks.Lock(target, locks.FLOCK, self.plan)
        self.staged: StagedFile | StagedGroup | None = None
        # The copy is an empty file that stands in for a missing one, so the library must overwrite it.
        self.is_fresh = False
        self.handles: list[Handle] = []
        self.key: object = None

    def prepare(self, flags: int, lock: bool = True, must_flock: bool = False, members: str | None = None) -> None:
        """`must_flock` is for a library whose locking cannot be turned off.

        `members` is a pattern for the names that make up the file, if the library spreads it over several.
        """
        wanted = lock and self.plan.own and not _locks_are_declined()
        if wanted and (flags & os.O_CREAT or members or posix.access(self.target, os.F_OK)):
            if not self.lock.acquire(shared=not self.writing, wait=False, patient=True):
                raise report.error(errno.EAGAIN, "unable to lock file: another process has it open", self.target)
        if not self.writing:
            self.staged = StagedFile.for_reading(self.target)
        elif needs_staging(self.target) or (must_flock and self.flock_fails()):
            if members:
                self.staged = StagedGroup(self.target, members)
            else:
                self.staged = StagedFile.for_writing(self.target, flags)
                self.is_fresh = bool(flags & os.O_CREAT) and not posix.stat(self.staged.local).st_size

    def is_native(self) -> bool:
        """Whether the mount gives the library all it needs, so that there is nothing to follow."""
        return not self.staged and self.plan.kernel and not self.plan.own

    def flock_fails(self) -> bool:
        """Whether the library's own lock would be in the way of an open on the mount."""
        return not self.staged and not self.plan.kernel and not _locks_are_declined()

    def flush(self, snapshot: Callable[[], contextlib.AbstractContextManager[object]] | None = None) -> None:
        """The library has flushed it. See StagedFile.flush."""
        if isinstance(self.staged, StagedFile):
            self.staged.flush(snapshot)

    def end(self, failed: bool = False) -> None:
        try:
            if self.staged and self.process == os.getpid():
                self.staged.abandon() if failed or not self.writing else self.staged.close()
        finally:
            self.lock.release()


def _locks_are_declined() -> bool:
    return os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0")


def _identity(target: str) -> object:
    """What stays the same when an open file is renamed, and changes when it is replaced."""
    try:
        return entries.indexed_folder(target) or tuple(posix.stat(target)[1:3])
    except OSError:
        return target

"""Files that HDF5 opens by name, locks with flock and writes in place, whichever library carries it.

Each is locked in HDF5's stead, staged if need be, and published when the library's last handle has gone.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import re
import threading
from typing import Any, Callable, Iterator, Protocol

from .. import locks, report, runtime
from ..filesystem import descriptors, mounts, probe, scratch
from ..pathnames import dirname, join, split
from ..staging import entries, pending, transactions
from ..staging.transactions import CopyReader, FileTransaction, FolderTransaction, needs_staging

LOCKING_VARIABLE = "HDF5_USE_FILE_LOCKING"
FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "a": os.O_RDWR | os.O_CREAT,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "x": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}
# With less scratch space than this left, writes have failed, though HDF5 may close the file without a word.
_FULL_DISK_BYTES = 64 << 10

_libraries: dict[str, Library] = {}


class Handle(Protocol):
    """The library's own hold on a file. It must not keep the file open."""

    def is_open(self) -> bool: ...
    def close(self) -> None: ...


class Library:
    """The open files of one library, which has an HDF5 to itself. `mutex` is held for all work on them."""

    def __init__(self, mutex: Any) -> None:
        self.mutex = mutex
        self.files: dict[object, OpenFile] = {}
        self._timer = runtime.Timer(0.25, self._collect, lambda: self.files)
        runtime.before_children(self._collect)
        runtime.at_exit(runtime.CLOSE, self._close_all)
        # A child must not find the mutex held by a timer that it does not have.
        in_child = getattr(mutex, "_at_fork_reinit", mutex.release)
        runtime.at_fork(in_child, before=mutex.acquire, in_parent=mutex.release)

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
            file = OpenFile(self, target, flags != os.O_RDONLY)
            try:
                with report.naming(name):
                    file.prepare(flags, **options)
                yield file
            except BaseException:
                file.end(failed=True)
                raise
            if isinstance(file.staged, FileTransaction) and flags & os.O_CREAT:
                # ext4 writes a truncated file to disk at its next close. Let that be now, while it is empty.
                posix.close(posix.open(file.staged.local, os.O_RDONLY))
            if not file.is_native():
                file.key = _identity(target)
                if file.key in self.files:  # the mount has given the number of an open file to another
                    file.key = file
                self.files[file.key] = file
                self._timer.start()

    def _already_open(self, target: str, flags: int) -> OpenFile | None:
        key = _identity(target) if self.files else None
        for file in [file for file in self.files.values() if file.target == target]:
            if not file.end_if_closed() and file.key != key:
                file.lock.release()  # it was deleted or replaced, and the name is another file's now
        found = self.files.get(key)
        if not found or found.end_if_closed():
            return None
        if flags != os.O_RDONLY and not found.writing and (found.staged or needs_staging(target)):
            # HDF5 refuses this too, but only after it has opened the file on the mount for writing.
            raise OSError(f"Unable to open {target} for writing (file is already open for read-only)")
        found.handles = [handle for handle in found.handles if handle.is_open()]
        return found

    def _collect(self) -> None:
        for file in list(self.files.values()):
            file.collect()
            if file.catch_up and isinstance(file.staged, FileTransaction) and file.staged.is_flush_due():
                file.catch_up()

    def _close_all(self) -> bool:
        succeeded = True
        # Readers are left open, for daemon threads that still use them.
        for file in [file for file in list(self.files.values()) if file.process == os.getpid()]:
            try:
                for handle in file.handles if file.writing else ():
                    with self.mutex:
                        if handle.is_open():
                            handle.close()
                file.end()
            except Exception as error:  # whatever the library raises, the other files still get their turn
                report.alarm(f"could not finish {file.target}: {error}")
                succeeded = False
        return succeeded


class Members:
    """A transaction for the files beside `target` whose names match `members`."""

    def __init__(self, target: str, members: str, writing: bool = True) -> None:
        self._writing, self._is_ended = writing, False
        parent, leaf = split(target)
        remark = "cannot take a library's own way of writing or locking; its files are used through local copies"
        report.fallback(mounts.label(target), "staging", remark)
        self._folder = FolderTransaction(parent)
        self.local = join(self._folder.local, leaf)
        try:
            for name in filter(re.compile(members).fullmatch, posix.listdir(parent)):
                self._folder.fetch(name)
        except BaseException:
            self._folder.discard(keep=False)
            raise

    def commit(self) -> None:
        if self._writing:
            self._is_ended = True
            self._folder.commit()
        self.discard()

    def discard(self) -> None:
        if not self._is_ended:
            self._is_ended = True
            self._folder.discard()


class OpenFile:
    """All the opens of one file by one library in this process."""

    def __init__(self, library: Library, target: str, writing: bool) -> None:
        self.target = target
        self.writing = writing
        self.process = os.getpid()
        self.plan = locks.plan(target, locks.FLOCK)
        self.lock = locks.Lock(target, locks.FLOCK, self.plan)
        self.staged: CopyReader | Members | None = None
        # The copy is an empty file that stands in for a missing one, so the library must overwrite it.
        self.is_fresh = False
        # The library's own lock would fail on the mount.
        self.flock_fails = False
        self.handles: list[Handle] = []
        self.key: object = None
        # Flushes and publishes, for a library that the timer may call.
        self.catch_up: Callable[[], None] | None = None
        self._library = library

    def prepare(self, flags: int, lock: bool = True, version: str | None = None, members: str | None = None) -> None:
        """`version` is that of an HDF5 whose locking cannot be turned off.

        `members` is a pattern for the names that make up the file, if a driver spreads it over several.
        """
        if lock and self.plan.own and not locks_are_declined():
            if not self.lock.acquire(shared=not self.writing, wait=False, patient=True):
                reason = f"unable to lock file, errno = {errno.EAGAIN}: another process has it open"
                raise report.error(errno.EAGAIN, reason, self.target)
        fails = version is not None and flock_stops(self.target, version)
        if not self.writing:
            self.staged = transactions.reader_of(self.target)
        elif members and (fails or needs_staging(self.target)):
            self.staged = Members(self.target, members)
        elif fails or needs_staging(self.target):
            self.staged = FileTransaction(self.target, flags)
            self.is_fresh = bool(flags & os.O_CREAT) and not posix.stat(self.staged.local).st_size
        self.flock_fails = fails and not self.staged
        if fails and self.writing:
            remark = "has no flock, which this library insists on; its files are written locally and then copied"
            report.fallback(mounts.label(self.target), "staging", remark)

    def is_native(self) -> bool:
        """Whether the mount gives the library all it needs, so that there is nothing to follow."""
        return not self.staged and self.plan.kernel and not self.plan.own

    def is_followed(self) -> bool:
        return self._library.files.get(self.key) is self

    def has_descriptor(self) -> bool:
        """Whether this process still has it open, which is asked when the library's own objects are gone."""
        path = dirname(self.staged.local) if self.staged else self.target
        return bool(descriptors.own_users(path, writers=self.writing))

    def flush(self, again: Callable[[], object] | None = None, is_minor: bool = False) -> None:
        """The library has flushed it. See FileTransaction.flush."""
        if isinstance(self.staged, FileTransaction) and self.writing:
            self._require_room()
            self.staged.flush(again, is_minor)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Close a handle in the block. If that fails, the mount keeps what it has."""
        with self._library.mutex:
            try:
                yield
            except Exception:
                self.end(failed=True)
                raise
            # An error in an exit handler is printed, but does not reach the job's status.
            self.end_if_closed() if threading.main_thread().is_alive() else self.collect()

    def end_if_closed(self) -> bool:
        with self._library.mutex:
            if any(handle.is_open() for handle in self.handles):
                return False
            self.end()
            return True

    def collect(self) -> None:
        """With no caller to tell, a failure waits for the next use of the file, or the exit."""
        try:
            self.end_if_closed()
        except OSError as error:
            pending.failures[self.target] = error

    def end(self, failed: bool = False) -> None:
        """Publish and unlock, once."""
        if self.is_followed():
            del self._library.files[self.key]
        with contextlib.ExitStack() as stack:
            stack.callback(self.lock.release)
            staged, self.staged = self.staged, None
            if staged and self.process == os.getpid():
                stack.callback(staged.discard)  # which does nothing after a commit
                if self.writing:
                    self._require_room()
                if not failed:
                    staged.commit()

    def _require_room(self) -> None:
        if scratch.free_bytes() < _FULL_DISK_BYTES:
            raise entries.no_room(self.target)


def library(name: str, mutex: Any = None) -> Library:
    return _libraries.get(name) or _libraries.setdefault(name, Library(mutex or threading.RLock()))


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
    is_enosys = is_lustre or str(answer.remark).startswith(f"errno {errno.ENOSYS},")
    return not (forgives and is_enosys) or os.environ.get(LOCKING_VARIABLE) in ("TRUE", "1")


def _identity(target: str) -> object:
    """What stays the same when an open file is renamed, and changes when it is replaced."""
    try:
        return entries.indexed_folder(target) or tuple(posix.stat(target)[1:3])
    except OSError:
        return target

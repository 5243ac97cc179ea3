"""Files that HDF5 opens by name, locks with flock and writes in place, whichever library carries it.

Each is locked in HDF5's stead, staged if need be, and published when the library's last handle has gone.
"""

from __future__ import annotations

import os
from typing import Any, Callable

from ...base import report, system
from ...copies import entries
from ...copies.transactions import FileTransaction, needs_staging
from ...filesystem import late_names
from .. import base
from .open_file import LOCKING_VARIABLE, Members, OpenFile, Result, flock_stops

__all__ = ["FLAGS", "LOCKING_VARIABLE", "Members", "OpenFile", "flock_stops", "library"]

FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "a": os.O_RDWR | os.O_CREAT,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "x": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}

_libraries: dict[str, Library] = {}


class Library:
    """The open files of one library, which has an HDF5 to itself. `mutex` is held for all work on them."""

    def __init__(self, mutex: Any) -> None:
        # A library that has a mutex of its own can be called from the timer.
        self._is_thread_safe = mutex is not None
        self.mutex = mutex or system.new_rlock()
        base.hold_across_forks(self.mutex)

    def open(self, target: str, name: Any, flags: int, call: Callable[[OpenFile], Result], **options: Any) -> Result:
        """`call` opens the file, and adds to its `handles`. For `options`, see OpenFile.prepare."""
        late_names.await_own(target)
        with self.mutex:
            with report.naming(name):
                file = self._already_open(target, flags)
            if file:
                file.is_fresh = False
                return call(file)  # the library knows which opens go together
            file = OpenFile(target, flags != os.O_RDONLY, self.mutex, self._is_thread_safe)
            try:
                file.begin()
                with report.naming(name):
                    file.prepare(flags, **options)
                result = call(file)
                if file.is_native():
                    file.forget()
                    return result
                if isinstance(file.staged, FileTransaction) and flags & os.O_CREAT:
                    # ext4 writes a truncated file to disk at its next close. Let that be now, while it is empty.
                    system.close(system.open(file.staged.local, os.O_RDONLY))
                file.start_ticking()
                return result
            except BaseException:
                file.abandon(keep=False)
                raise

    def _already_open(self, target: str, flags: int) -> OpenFile | None:
        files = [file for file in base.listed(OpenFile) if file.mutex is self.mutex]
        found, folder = None, entries.indexed_folder(target) if files else None
        for file in [file for file in files if file.target == target or (folder and file.folder == folder)]:
            if not file.end_if_closed():
                if file.has_name(target, folder):
                    found = file
                else:  # it was deleted or replaced, and the name is another file's now
                    file.unlock()
        if found and flags != os.O_RDONLY and not found.writing and (found.staged or needs_staging(target)):
            # HDF5 refuses this too, but only after it has opened the file on the mount for writing.
            raise OSError(f"Unable to open {target} for writing (file is already open for read-only)")
        if found:
            found.handles = [handle for handle in found.handles if handle.is_open()]
        return found


def library(name: str, mutex: Any = None) -> Library:
    return _libraries.get(name) or _libraries.setdefault(name, Library(mutex))

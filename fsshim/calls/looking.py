"""stat and listings: a job sees its own pending writes at once, and none of fsshim's work files."""

from __future__ import annotations

import os
from stat import S_ISLNK, S_ISREG, ST_SIZE
from typing import Any, Callable

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, join
from ..copies import attaching, entries
from ..files import streams
from ..filesystem import hidden, late_names, mounts
from ..publish import records, recovery


def stat(target: str, follow: bool = True) -> os.stat_result:
    return late_names.retrying(lambda: _stat(mounts.place(target), follow), target)


def may_exist_after_all(target: str) -> bool:
    """Whether to repeat a call that did not find it."""
    return late_names.has_appeared(target)


def _stat(target: mounts.Place, follow: bool) -> os.stat_result:
    name, dir_fd = target.given or (target, None)
    try:
        found = system.lstat(name, dir_fd=dir_fd)  # which also tells whether it is a link, for no more requests
    except FileNotFoundError:
        if not entries.indexed_folder(target) and not records.may_be_hiding(target):
            raise
    else:
        is_disturbed = records.may_touch(target, S_ISREG(found.st_mode)) and records.touching(target)
        if not is_disturbed and not (follow and S_ISLNK(found.st_mode)) and not entries.indexed_folder(target):
            return _with_streamed_size(target, found)
    exact = target.exact(follow)
    if exact:
        attempt(recovery.settle, exact)  # a question is answered even if interrupted work cannot be finished
        with ignoring(), attaching.existing(exact, raise_failure=False) as staged:
            if staged:
                return system.stat(staged[0].local(staged[1]))
    return _with_streamed_size(exact or target, system.stat(name, dir_fd=dir_fd, follow_symlinks=follow))


def present(target: str) -> str | None:
    """The local path that stands for a file, if one does."""
    with attaching.existing(target, raise_failure=False) as found:
        return found[0].local(found[1]) if found else None


def listdir(folder: str, native: Callable[[], list[Any]]) -> list[Any]:
    try:
        names = native()
    except FileNotFoundError:
        if not attempt(recovery.settle, folder) and not late_names.has_appeared(folder):
            raise
        names = native()
    if _await_unlisted(folder, names):
        names = native()
    hiding = [name for name in map(os.fsdecode, names) if name[:1] == "." and hidden.is_hidden(name)]
    has_work = hidden.WORK_FOLDER in hiding
    if attempt(recovery.settle, folder, fresh=has_work, inside=has_work):
        names = native()
    elif not hiding:
        return names
    return [name for name in names if not hidden.is_hidden(os.fsdecode(name))]


class Listing:
    """os.scandir's iterator."""

    def __init__(self, folder: str, native: Callable[[], Any]) -> None:
        attempt(recovery.settle, folder, inside=True)
        self._folder, self._native, self._entries = folder, native, late_names.retrying(native, folder)
        self._unseen = set(map(basename, late_names.arrivals(folder)))
        self._is_repeat = False
        self._may_be_pending = bool(streams.names) or entries.are_any()

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Any:
        for entry in self._entries:
            name = os.fsdecode(entry.name)
            is_new = not self._is_repeat or name in self._unseen
            self._unseen.discard(name)
            if is_new and not hidden.is_hidden(name):
                target = join(self._folder, name)
                is_pending = self._may_be_pending and (streams.of(target) or entries.indexed_folder(target))
                return _PendingEntry(entry, target) if is_pending else entry
        if not self._is_repeat and any(late_names.await_own(join(self._folder, name)) for name in self._unseen):
            self._entries, self._is_repeat = self._native(), True
            return next(self)
        raise StopIteration

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_repeat = True
        self._entries.close()


class _PendingEntry:
    def __init__(self, entry: os.DirEntry[Any], target: str) -> None:
        self._entry, self._target = entry, target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self._entry.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return stat(self._target)


def _await_unlisted(folder: str, names: list[Any]) -> bool:
    expected = late_names.arrivals(folder)
    listed = set(map(os.fsdecode, names)) if expected else ()
    return any(late_names.await_own(path) for path in expected if basename(path) not in listed)


def _with_streamed_size(target: str, found: os.stat_result) -> os.stat_result:
    with ignoring():  # another thread closed it
        if not found.st_size and (size := max(map(streams.written_size, streams.of(target)), default=0)):
            fields: Any = found.__reduce__()[1]
            numbered, named = fields
            return os.stat_result((*numbered[:ST_SIZE], size, *numbered[ST_SIZE + 1 :]), named)
    return found

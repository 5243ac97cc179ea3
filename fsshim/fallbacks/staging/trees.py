"""Staging several files that belong together, such as a checkpoint."""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import stat
from typing import Any, Callable, Iterator

from ... import report
from ...filesystem import mounts
from .. import hidden, publishing, recovery, transfer, versions
from . import entries
from .copies import Conflict, conflict_error
from .entries import KEPT, TORN, UPDATE, Entry, Record


class StagedFolder(Entry):
    """`data` stands for the folder `target`. It starts empty, and what is put in it is published together."""

    def __init__(self, target: str) -> None:
        super().__init__(entries.new_folder())
        self.target = target
        with _blaming_scratch(target), self.locked():
            self._record = self.create(target, UPDATE, is_tree=True)
        self._fetched: dict[str, list[int]] = {}
        self._checked = False

    def fetch(self, name: str) -> None:
        """Bring a file or a tree, if it exists. From then on, nothing that others change is overwritten."""
        self._checked = True
        recovery.settle(os.path.join(self.target, name), inside=True)
        names = list(_names_below(self.target, name))
        files = {name: posix.stat(os.path.join(self.target, name)) for name in names if not name.endswith("/")}
        total = sum(found.st_size for found in files.values())
        entries.require_room(total, os.path.join(self.target, name))
        with transfer.Progress(f"fetching {os.path.join(self.target, name)}", total) as progress:
            for below in names:
                local = os.path.join(self.data, below)
                os.makedirs(os.path.dirname(local), exist_ok=True)
                if below in files:
                    found = files[below]
                    with transfer.closing(posix.open(local, os.O_WRONLY | os.O_CREAT, found.st_mode | 0o600)) as to:
                        transfer.pour(transfer.Piece(os.path.join(self.target, below), 0, found.st_size), to, progress)
                    self._fetched[below] = entries.backdate(local, found.st_mtime_ns)
                    base = versions.Version(found.st_size, found.st_mtime_ns)
                    self._record.bases[below] = versions.with_checksum(base, local)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """If the block fails, nothing is published or kept, and a full disk is said to be the scratch disk."""
        try:
            with _blaming_scratch(self.target):
                yield
        except BaseException:
            self.abandon()
            raise

    def publish(self, order: Callable[[str], Any] = str) -> None:
        """Publish what is new or changed, sorted by `order` of each relative name, and remove the local copy."""
        record = self._record
        names = list(_names_below(self.data, ""))
        changed = [name for name in names if name.endswith("/") or _stamp(self.data, name) != self._fetched.get(name)]
        record.order = sorted(changed, key=order)
        deleted = {name: record.bases[name] for name in self._fetched.keys() - names}
        if self._checked:
            record.bases = {name: record.bases.get(name) for name in changed if not name.endswith("/")}
        with self.locked():
            try:
                self.save(record)  # with an order it is whole, and recovery can publish it
                publish_entry(self, record)
            except Conflict:
                self.remove(record)
                raise
            except OSError as error:
                self.set_aside(record, KEPT)
                where = f"nothing was lost: the files are in {self.data}"
                report.explained(error, f"{where}, and `{report.command('recover')}` publishes them")
                raise
            self.remove(record)
        for name, base in deleted.items():
            if versions.matches(os.path.join(self.target, name), base, thorough=True):
                posix.unlink(os.path.join(self.target, name))

    def abandon(self, keep: bool = False) -> None:
        """Publish nothing. With `keep`, what was written stays in scratch for a while."""
        with self.locked():
            names = [name for name in _names_below(self.data, "") if not name.endswith("/")]
            if keep and any(_stamp(self.data, name) != self._fetched.get(name) for name in names):
                self.set_aside(self._record, TORN)
                report.warn(f"nothing was published to {self.target}; the unfinished files are in {self.data}")
            else:
                self.remove(self._record)


def publish_entry(entry: Entry, record: Record) -> None:
    target = str(record.target)
    if entries.mount_line(target) != record.mount:
        raise report.error(errno.ENODEV, f"{record.mount[0]} is not mounted as it was", target)
    os.makedirs(target, exist_ok=True)
    uploads = []
    for name in sorted(name for name in record.order if name.endswith("/")):
        with contextlib.suppress(FileExistsError):
            posix.mkdir(os.path.join(target, name))
    for name in (name for name in record.order if not name.endswith("/")):
        local = os.path.join(entry.data, name)
        mode = stat.S_IMODE(posix.stat(local).st_mode)
        uploads.append(publishing.Upload([transfer.whole(local)], mounts.real_path(os.path.join(target, name)), mode))
    if not uploads:
        return
    with recovery.guard(uploads[-1].target):
        if not record.bases:
            # A later recovery must not overwrite what is saved here in the meantime.
            names = [name for name in record.order if not name.endswith("/")]
            record.bases = {name: versions.version_of(upload.target) for name, upload in zip(names, uploads)}
            entry.save(record)
        changed = [upload.target for upload in uploads if _has_changed(entry, record, upload)]
        if changed:
            uploads = [upload._replace(target=recovery.aside(upload.target, "conflict")) for upload in uploads]
        with recovery.guard(uploads[-1].target) if changed else contextlib.nullcontext():
            publishing.publish(uploads)
    if changed:
        raise conflict_error(changed[0], ", ".join(upload.target for upload in uploads))


@contextlib.contextmanager
def _blaming_scratch(target: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise entries.no_room(target) from error
        raise


def _has_changed(entry: Entry, record: Record, upload: publishing.Upload) -> bool:
    local = upload.pieces[0]
    now = versions.version_of(upload.target)
    if not now or versions.matches(upload.target, record.bases[os.path.relpath(local.path, entry.data)], True):
        return False
    return now.size != local.end or not versions.same_bytes(local.path, upload.target, local.end)


def _names_below(top: str, name: str) -> Iterator[str]:
    """`name` and all below it, relative to `top`. Folders end in a slash, and come before their contents."""
    try:
        is_folder = stat.S_ISDIR(posix.stat(os.path.join(top, name)).st_mode)
    except FileNotFoundError:
        return
    if name:
        yield f"{name}/" if is_folder else name
    for child in sorted(posix.listdir(os.path.join(top, name))) if is_folder else ():
        if not hidden.is_hidden(child):
            yield from _names_below(top, os.path.join(name, child))


def _stamp(top: str, name: str) -> list[int]:
    return entries.stamp(os.path.join(top, name))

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
from .. import deleting, hidden, publishing, recovery, transfer, versions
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
        source = os.path.join(self.target, name)
        recovery.settle(source, inside=True)
        names = _names_below(self.target, name)
        files = {below: found for below, found in names.items() if not below.endswith("/")}
        for below in names:
            os.makedirs(os.path.dirname(os.path.join(self.data, below)), exist_ok=True)
        pieces = {
            os.path.join(self.data, below): transfer.Piece(os.path.join(self.target, below), 0, found.st_size)
            for below, found in files.items()
        }
        entries.fetch(pieces, source)
        for local, (below, found) in zip(pieces, files.items()):
            posix.chmod(local, stat.S_IMODE(found.st_mode) | 0o600)
            self._fetched[below] = entries.backdate(local, found.st_mtime_ns)
            self._record.bases[below] = versions.with_checksum(
                versions.Version(found.st_size, found.st_mtime_ns), local
            )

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
                deleting.delete(os.path.join(self.target, name))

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
    record.require_mounted()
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


def _names_below(top: str, name: str) -> dict[str, os.stat_result]:
    """`name` and all below it, relative to `top`. Folders end in a slash, and come before their contents."""
    found = {os.path.relpath(path, top): status for path, status in hidden.visible_below(os.path.join(top, name))}
    return {below + "/" * stat.S_ISDIR(status.st_mode): status for below, status in found.items() if below != "."}


def _stamp(top: str, name: str) -> list[int]:
    return entries.stamp(os.path.join(top, name))

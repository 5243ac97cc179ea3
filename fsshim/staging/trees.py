"""Staging several files that belong together, such as a checkpoint."""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import stat
from typing import Any, Callable, Iterator, List, Union

from .. import report
from ..errors import ignoring
from ..filesystem import deleting, hidden, mounts, versions
from ..pathnames import dirname, is_within, join
from ..publishing import recovery, transfer
from ..publishing import uploads as publishing
from . import entries
from .copies import Conflict, conflict_error
from .entries import KEPT, TORN, UPDATE, Entry, Record

# A file's size and time, a link's text, or None for a folder.
Stamp = Union[List[int], str, None]


class StagedFolder(Entry):
    """`data` stands for the folder `target`. It starts empty, and what is put in it is published together."""

    def __init__(self, target: str) -> None:
        super().__init__(entries.new_folder())
        self.target = target
        with _blaming_scratch(target), self.locked():
            self._record = self.create(target, UPDATE, is_tree=True)
        self._fetched: dict[str, Stamp] = {}
        self._checked = False
        self._replaced: dict[str, versions.Version | None] = {}

    def fetch(self, name: str) -> None:
        """Bring a file or a tree, if it exists. From then on, nothing that others change is overwritten."""
        self._checked = True
        source, copy = os.path.realpath(join(self.target, name)), join(self.data, name).rstrip("/")
        recovery.settle(source, inside=True)
        found = {copy + path[len(source) :]: (path, status) for path, status in hidden.visible_below(source, False)}
        pieces = {}
        for local, (path, status) in found.items():
            if stat.S_ISDIR(status.st_mode):
                os.makedirs(local, exist_ok=True)
            elif stat.S_ISLNK(status.st_mode):
                # One that leads out of the tree must still lead to the same place.
                text = posix.readlink(path)
                leads_to = join(dirname(path), text)
                posix.symlink(text if is_within(os.path.normpath(leads_to), source) else leads_to, local)
            elif stat.S_ISREG(status.st_mode):
                pieces[local] = transfer.Piece(path, 0, status.st_size)
        entries.fetch(pieces, source)
        for local, (path, status) in found.items():
            if local in pieces:
                entries.backdate(local, status.st_mtime_ns)
                base = versions.with_checksum(versions.Version(status.st_size, status.st_mtime_ns), local)
                self._record.bases[os.path.relpath(local, self.data)] = base
            if local in pieces or (stat.S_ISDIR(status.st_mode) and local != self.data):
                mode = stat.S_IMODE(status.st_mode) | (0o600 if local in pieces else 0o700)
                posix.chmod(local, mode if posix.access(path, os.W_OK) else mode & ~0o222)
        self._fetched.update(_stamps(self.data, copy))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """If the block fails, nothing is published or kept, and a full disk is said to be the scratch disk."""
        try:
            with _blaming_scratch(self.target):
                yield
        except BaseException:
            self.abandon()
            raise

    def publish(self, order: Callable[[str], Any] = str) -> dict[str, str]:
        """Publish what is new or changed, sorted by `order` of each relative name, and remove the local copy.

        Links are left to the caller: the result has the path and text of each that is to be made.
        """
        record, now = self._record, _stamps(self.data, self.data)
        changed = {name: stamp for name, stamp in now.items() if stamp is None or stamp != self._fetched.get(name)}
        links = {name: text for name, text in changed.items() if isinstance(text, str)}
        # A link is in the way of whatever has its name now. So is a file of a folder, and a folder of a file.
        replaced = [name for name in changed if name in self._fetched and _kinds_clash(self._fetched[name], now[name])]
        gone = {name: record.bases.get(name) for name in [*self._fetched.keys() - now.keys(), *replaced]}
        record.order = sorted((name + "/" * (now[name] is None) for name in changed if name not in links), key=order)
        if self._checked:
            files = [name for name in record.order if not name.endswith("/")]
            record.bases = {name: None if name in gone else record.bases.get(name) for name in files}
        in_the_way = [name for name in gone if any(is_within(name, top) for top in replaced if top not in links)]
        with self.locked():
            try:
                self.save(record)  # with an order it is whole, and recovery can publish it
                self._delete({name: gone.pop(name) for name in in_the_way})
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
        self._replaced = {name: gone.pop(name) for name in list(gone) if any(is_within(name, top) for top in links)}
        self._delete(gone)
        return {join(self.target, name): text.replace(self.data, self.target) for name, text in links.items()}

    def make_way(self, link: str) -> None:
        """Delete what had the place of a link that `publish` returned."""
        top = os.path.relpath(link, self.target)
        self._delete({name: base for name, base in self._replaced.items() if is_within(name, top)})

    def abandon(self, keep: bool = False) -> None:
        """Publish nothing. With `keep`, what was written stays in scratch for a while."""
        with self.locked():
            if keep and any(stamp != self._fetched.get(name) for name, stamp in _stamps(self.data, self.data).items()):
                self.set_aside(self._record, TORN)
                report.warn(f"nothing was published to {self.target}; the unfinished files are in {self.data}")
            else:
                self.remove(self._record)

    def _delete(self, bases: dict[str, versions.Version | None]) -> None:
        """Delete what was fetched, unless somebody has changed it or added to it."""
        for name in sorted(bases, reverse=True):
            path = join(self.target, name)
            if self._fetched[name] is None:
                with ignoring():
                    hidden.remove_folder(path)
            elif os.path.islink(path) if bases[name] is None else versions.matches(path, bases[name], thorough=True):
                deleting.delete(path)


def publish_entry(entry: Entry, record: Record) -> None:
    target = str(record.target)
    record.require_mounted()
    os.makedirs(target, exist_ok=True)
    uploads = []
    for name in sorted(name for name in record.order if name.endswith("/")):
        with contextlib.suppress(FileExistsError):
            posix.mkdir(join(target, name))
    for name in (name for name in record.order if not name.endswith("/")):
        local = join(entry.data, name)
        mode = stat.S_IMODE(posix.stat(local).st_mode)
        uploads.append(publishing.Upload([transfer.whole(local)], mounts.real_path(join(target, name)), mode))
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


def _stamps(top: str, path: str) -> dict[str, Stamp]:
    """Of a local path and all below it, by name relative to `top`."""
    stamps: dict[str, Stamp] = {}
    for below, found in hidden.visible_below(path, follow=False):
        if stat.S_ISREG(found.st_mode):
            stamps[os.path.relpath(below, top)] = [found.st_size, found.st_mtime_ns]
        elif stat.S_ISLNK(found.st_mode) or (stat.S_ISDIR(found.st_mode) and below != top):
            stamps[os.path.relpath(below, top)] = posix.readlink(below) if stat.S_ISLNK(found.st_mode) else None
    return stamps


def _kinds_clash(old: Stamp, new: Stamp) -> bool:
    return type(old) is not type(new) or isinstance(old, str)

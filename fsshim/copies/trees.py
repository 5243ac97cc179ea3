"""Staging several files that belong together, such as a checkpoint."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Any, Callable, Iterator, List, Union

from ..base import report, system
from ..base.errors import attempt, ignoring, is_failed_call
from ..base.pathnames import dirname, is_within, join
from ..filesystem import deleting, hidden, mounts, scratch, versions
from ..publish import recovery, transfer
from . import entries, merging_trees, sweeping
from .copy import Copy
from .ledger import UPDATE
from .merging import Conflict
from .state import Content

# A file's size and time, a link's text, or None for a folder.
Stamp = Union[List[int], str, None]


class FolderTransaction:
    """`local` stands for the folder `target`. It starts empty, and what is put in it is published together.

    As a context manager it commits, or discards if the block raises.
    """

    def __init__(self, target: str, order: Callable[[str], Any] = str) -> None:
        self._order = order
        self._entry = Copy(entries.new_folder())
        self.target, self.local = target, self._entry.data
        with _blaming_scratch(target), self._entry.locked():
            self._ledger = self._entry.create(target, UPDATE, is_tree=True)
            self._entry.save(self._ledger)
        self._fetched: dict[str, Stamp] = {}
        self._checked = False
        self._replaced: dict[str, versions.Version | None] = {}

    def fetch(self, name: str) -> None:
        """Bring a file or a tree, if it exists. From then on, nothing that others change is overwritten."""
        self._checked = True
        source, copy = (
            attempt(mounts.real_path, join(self.target, name)) or join(self.target, name),
            join(self.local, name).rstrip("/"),
        )
        recovery.settle(source, fresh=True, inside=True)
        found = {copy + path[len(source) :]: (path, status) for path, status in hidden.visible_below(source, False)}
        pieces = {}
        for local, (path, status) in found.items():
            if stat.S_ISDIR(status.st_mode):
                scratch.make_folders(local)
            elif stat.S_ISLNK(status.st_mode):
                # One that leads out of the tree must still lead to the same place.
                text = system.readlink(path)
                leads_to = join(dirname(path), text)
                system.symlink(text if is_within(os.path.normpath(leads_to), source) else leads_to, local)
            elif stat.S_ISREG(status.st_mode):
                pieces[local] = transfer.Piece(path, 0, status.st_size)
        sweeping.make_room(transfer.length(list(pieces.values())))
        entries.fetch(pieces, source)
        bases = dict(self._ledger.bases)
        for local, (path, status) in found.items():
            if local in pieces:
                entries.backdate(local, status.st_mtime_ns)
                base = versions.with_checksum(versions.Version(status.st_size, status.st_mtime_ns), local)
                bases[local[len(self.local) + 1 :]] = base
            if local in pieces or (stat.S_ISDIR(status.st_mode) and local != self.local):
                mode = stat.S_IMODE(status.st_mode) | (0o600 if local in pieces else 0o700)
                system.chmod(local, mode if system.access(path, os.W_OK) else mode & ~0o222)
        self._ledger.note_bases(bases)
        self._fetched.update(_stamps(self.local, copy))

    def __enter__(self) -> FolderTransaction:
        return self

    def __exit__(self, kind: object, error: object, _: object) -> None:
        if kind is None:
            self.commit()
            return
        # The block is one save, whose caller still has the data and needs the room to try again.
        is_full = is_failed_call(error, errno.ENOSPC, errno.EDQUOT)
        self.discard(keep=not is_full)
        if is_full:
            raise entries.no_room(self.target) from error  # type: ignore[misc]

    def commit(self) -> dict[str, str]:
        """Publish what is new or changed, sorted by the `order` of each relative name, and remove the local copy.

        Links are left to the caller: the result has the path and text of each that is to be made.
        """
        ledger, now = self._ledger, _stamps(self.local, self.local)
        changed = {name: stamp for name, stamp in now.items() if stamp is None or stamp != self._fetched.get(name)}
        links = {name: text for name, text in changed.items() if isinstance(text, str)}
        # A link is in the way of whatever has its name now. So is a file of a folder, and a folder of a file.
        replaced = [name for name in changed if name in self._fetched and _kinds_clash(self._fetched[name], now[name])]
        gone = {name: ledger.bases.get(name) for name in [*self._fetched.keys() - now.keys(), *replaced]}
        names = [name + "/" * (now[name] is None) for name in changed if name not in links]
        ledger.note_order(sorted(names, key=self._order))
        if self._checked:
            files = [name for name in ledger.order if not name.endswith("/")]
            ledger.note_bases({name: None if name in gone else ledger.bases.get(name) for name in files})
        in_the_way = [name for name in gone if any(is_within(name, top) for top in replaced if top not in links)]
        with self._entry.locked():
            try:
                self._entry.save(ledger)  # with an order it is whole, and recovery can publish it
                self._delete({name: gone.pop(name) for name in in_the_way})
                ledger.require_mounted()
                merging_trees.publish(self._entry, ledger)
            except Conflict:
                self._entry.remove(ledger)
                raise
            except OSError as error:
                if not is_failed_call(error):
                    raise
                self._entry.set_aside(ledger, Content.KEPT)
                where = f"nothing was lost: the files are in {self.local}"
                report.explained(error, f"{where}, and `{report.command('recover')}` publishes them")
                raise
            self._entry.remove(ledger)
        self._replaced = {name: gone.pop(name) for name in list(gone) if any(is_within(name, top) for top in links)}
        self._delete(gone)
        return {join(self.target, name): text.replace(self.local, self.target) for name, text in links.items()}

    def make_way(self, link: str) -> None:
        """Delete what had the place of a link that `commit` returned."""
        top = link[len(self.target) :].lstrip("/")
        self._delete({name: base for name, base in self._replaced.items() if is_within(name, top)})

    def discard(self, keep: bool = True) -> None:
        """Publish nothing. With `keep`, what was written stays in scratch, and is named."""
        with self._entry.locked():
            if keep and any(
                stamp != self._fetched.get(name) for name, stamp in _stamps(self.local, self.local).items()
            ):
                self._entry.set_aside(self._ledger, Content.TORN)
                report.warn(f"nothing was published to {self.target}; the unfinished files are in {self.local}")
            else:
                self._entry.remove(self._ledger)

    def _delete(self, bases: dict[str, versions.Version | None]) -> None:
        """Delete what was fetched, unless somebody has changed it or added to it."""
        for name in sorted(bases, reverse=True):
            path = join(self.target, name)
            if self._fetched[name] is None:
                with ignoring():
                    hidden.remove_folder(path)
            elif (
                attempt(system.readlink, path)
                if bases[name] is None
                else versions.matches(path, bases[name], thorough=True)
            ):
                deleting.delete(path)


@contextlib.contextmanager
def _blaming_scratch(target: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise entries.no_room(target) from error
        raise


def _stamps(top: str, path: str) -> dict[str, Stamp]:
    """Of a local path and all below it, by name relative to `top`."""
    stamps: dict[str, Stamp] = {}
    for below, found in hidden.visible_below(path, follow=False):
        if stat.S_ISREG(found.st_mode):
            stamps[below[len(top) + 1 :]] = [found.st_size, found.st_mtime_ns]
        elif stat.S_ISLNK(found.st_mode) or (stat.S_ISDIR(found.st_mode) and below != top):
            stamps[below[len(top) + 1 :]] = system.readlink(below) if stat.S_ISLNK(found.st_mode) else None
    return stamps


def _kinds_clash(old: Stamp, new: Stamp) -> bool:
    return type(old) is not type(new) or isinstance(old, str)

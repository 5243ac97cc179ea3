"""An entry in scratch: a folder with local data, a ledger that says where it belongs, and notes.

Processes of one user share entries, so a ledger is read and changed only under the entry's lock.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
from typing import Any, Iterator, Sequence

from ..base import report, runtime, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, join
from ..base.progress import Progress
from ..filesystem import hidden, host, mounts, scratch
from ..publish import transfer
from . import liveness, origins
from .ledger import APPEND, FORMAT, Ledger, mount_line
from .state import Content

FOLDER = "copies"
LEDGER = "record.json"
# A note: see origins.describe.
ORIGIN = "origin"
_UNSHARED = "unshared"

# More than one tick of any clock that the kernel stamps files with.
_CLOCK_TICK_NS = 20_000_000
LEFT_TO_THE_MOUNT = "scratch has no room for a local copy, so the file is left to the mount; see FSSHIM_SCRATCH"


class Entry:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.data = join(folder, "data")
        self.root = dirname(dirname(folder))
        self.table = join(self.root, "locks")

    def create(self, target: str, access: str, **fields: Any) -> Ledger:
        """Until its ledger is saved, the entry is litter to any other process."""
        self.make_folders()
        self.set_note(ORIGIN, origins.describe(target))
        fields.update(boot=host.boot(), published_at=system.now(), writers=[liveness.own_token(self.table)])
        fields.setdefault("name", basename(target))
        return Ledger(target=str(target), mount=mount_line(target), access=access, **fields)

    def local(self, ledger: Ledger) -> str:
        return self.data if ledger.is_tree else join(self.data, ledger.name)

    def make_folders(self) -> None:
        for folder in (self.root, dirname(self.folder), self.folder, self.data):
            scratch.make_folder(folder)

    def read(self) -> Ledger | None:
        """None if the entry is gone, or is not in a format that this version knows."""
        fields = self.note(LEDGER)
        return Ledger(**fields) if isinstance(fields, dict) and fields.get("version") == FORMAT else None

    def save(self, ledger: Ledger) -> None:
        with ignoring(errno.ENOSPC, errno.EDQUOT):
            return scratch.save(join(self.folder, LEDGER), vars(ledger))
        # Publishing must not need room. The block that the old ledger has is large enough for the new one.
        attempt(system.unlink, join(self.folder, f"{LEDGER}.new"))
        with transfer.closing(system.open(join(self.folder, LEDGER), os.O_WRONLY | os.O_CREAT, 0o600)) as descriptor:
            system.write(descriptor, json.dumps(vars(ledger)).encode().ljust(system.fstat(descriptor).st_size))

    def note(self, name: str) -> Any:
        return scratch.load(join(self.folder, name))

    def set_note(self, name: str, value: Any) -> None:
        """None removes it."""
        with ignoring(errno.ENOENT):
            system.unlink(join(self.folder, name)) if value is None else scratch.save(join(self.folder, name), value)

    @contextlib.contextmanager
    def locked(self, seconds: float | None = None) -> Iterator[Ledger | None]:
        """With `seconds`, it raises EBUSY after that long."""
        with self.lock(seconds):
            yield self.read()

    def lock(self, seconds: float | None = None, with_folders: Sequence[str] = ()) -> Any:
        """Other folders of the same table cost no further descriptor."""
        folders = [self.folder, *with_folders]
        if seconds is not None or not runtime.process.exiting:
            return host.exclusive(folders, self.table, seconds)
        while True:  # another thread of the job may hold it, and be waiting for the one that exits
            try:
                return host.exclusive(folders, self.table, runtime.PATIENCE_SECONDS)
            except OSError as error:
                is_moving = system.now() - Progress.moved_at < runtime.PATIENCE_SECONDS
                if error.errno != errno.EBUSY or (any(map(host.is_held_here, folders)) and not is_moving):
                    raise

    def live_writers(self, ledger: Ledger) -> list[str]:
        return [token for token in ledger.writers if liveness.is_alive(token, self.table)]

    def remove(self, ledger: Ledger | None = None) -> None:
        if ledger:
            self.unindex(ledger)
        self.set_note(LEDGER, None)
        scratch.remove_tree(self.folder)

    def set_aside(self, ledger: Ledger, content: Content) -> None:
        """Take the entry out of use and keep its data."""
        self.unindex(ledger)
        ledger.set_aside(content)
        with ignoring():  # the old ledger still leads to the data
            self.save(ledger)
            for path, _ in hidden.visible_below(self.data, follow=False) if content is Content.KEPT else ():
                with transfer.closing(system.open(path, os.O_RDONLY)) as descriptor:
                    attempt(system.fsync, descriptor)

    def restore(self, ledger: Ledger, descriptor: int) -> None:
        """Put back what a cleaner has removed. The keeper may have sent rows since `ledger` was read."""
        self.make_folders()
        with ignoring(errno.EEXIST):
            system.symlink(f"/proc/{system.readlink('/proc/self')}/fd/{descriptor}", self.local(ledger))
        if ledger.access == APPEND and ledger.base and not ledger.appending:
            ledger.start_adding(
                ledger.synced_size, system.fstat(descriptor).st_size, ledger.base.size, not ledger.diverged
            )
        ledger.note_writers([liveness.own_token(self.table)])
        self.save(ledger)

    def index(self, target: str) -> None:
        """Make this the entry that opens of `target` share."""
        link = join(self.folder, "link")
        with ignoring(errno.EEXIST):
            system.symlink(basename(self.folder), link)
        system.rename(link, join(self.root, FOLDER, _key(target)))

    def unshare(self, target: str) -> None:
        """Opens of `target` no longer get this entry, but renames and deletes still find it."""
        for _ in range(3):  # whoever empties the folder removes it
            with ignoring(errno.ENOENT, errno.EEXIST):
                folder = scratch.make_folder(join(scratch.make_folder(join(self.root, _UNSHARED)), _key(target)))
                system.symlink(self.folder, join(folder, basename(self.folder)))
                break
        self._drop_index(target)

    def unindex(self, ledger: Ledger) -> None:
        if ledger.target:
            self._drop_index(ledger.target)
            with ignoring():
                system.unlink(join(self.root, _UNSHARED, _key(ledger.target), basename(self.folder)))
                system.rmdir(join(self.root, _UNSHARED, _key(ledger.target)))

    def _drop_index(self, target: str) -> None:
        link = join(self.root, FOLDER, _key(target))
        if attempt(system.readlink, link) == basename(self.folder):
            attempt(system.unlink, link)


def new_folder() -> str:
    return join(scratch.root(), FOLDER, host.new_token())


def indexed_folder(target: str) -> str | None:
    """The entry that opens of `target` share, if there is one."""
    root = attempt(scratch.root)
    if not root or not system.access(f"{root}/{FOLDER}", os.F_OK):  # as for every user who only reads
        return None
    name = attempt(system.readlink, f"{root}/{FOLDER}/{_key(target)}")
    return name and f"{root}/{FOLDER}/{name}"


def folders_for(target: str) -> list[str]:
    """Every entry that may stand for the file `target`."""
    root = attempt(scratch.root)
    names = attempt(system.listdir, f"{root}/{_UNSHARED}/{_key(target)}") if root else None
    return sorted(filter(None, {indexed_folder(target), *(f"{root}/{FOLDER}/{name}" for name in names or ())}))


def are_any() -> bool:
    return bool(attempt(lambda: system.listdir(join(scratch.root(), FOLDER))))


def folder_holding(local: str) -> str | None:
    """The entry whose data a local path is, if there is one."""
    folder = dirname(dirname(local))
    root, _, token = folder.rpartition(f"/{FOLDER}/")
    is_laid_out = basename(root).startswith("fsshim-") and "/" not in token and local.startswith(f"{folder}/data/")
    return folder if is_laid_out and scratch.is_root(root) else None


def all_folders(root: str) -> list[str]:
    names = attempt(system.listdir, join(root, FOLDER)) or ()
    return [join(root, FOLDER, name) for name in names if not name.startswith("for-")]


def stamp(local: str) -> list[int]:
    found = system.stat(local)
    return [found.st_size, found.st_mtime_ns]


def backdate(local: str, mtime_ns: int | None = None) -> list[int]:
    """Date a file a moment back, so that even a write within the same tick changes its stamp."""
    mtime_ns = min(mtime_ns or system.stat(local).st_mtime_ns, system.wall_time_ns() - _CLOCK_TICK_NS)
    system.utime(local, ns=(mtime_ns, mtime_ns))
    return [system.stat(local).st_size, mtime_ns]


def fetch(pieces: dict[str, transfer.Piece], target: str) -> None:
    """Write each piece of `target`, or of the files that go with it, to the start of a local path."""
    total = transfer.length(list(pieces.values()))
    require_room(total, target)
    with Progress(f"fetching {target}", total) as progress:
        for local, piece in pieces.items():
            with transfer.closing(system.open(local, os.O_WRONLY | os.O_CREAT, 0o600)) as descriptor:
                transfer.pour(piece, descriptor, progress)


class NoRoom(OSError):
    """Scratch cannot take a copy."""


def require_room(size: int, target: str) -> None:
    if size > scratch.free_bytes():
        raise no_room(target)


def no_room(target: str) -> OSError:
    advice = f"it needs a local copy, and {scratch.root()} has no room; set FSSHIM_SCRATCH to a larger disk"
    return NoRoom(*report.error(errno.ENOSPC, advice).args, target)


def _key(target: str) -> str:
    return f"for-{host.digest(target, mounts.mount_of(target).device)}"

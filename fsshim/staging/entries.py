"""An entry in scratch: a folder with the local data, and a record that says where it belongs.

Processes of one user share entries, so a record is read and changed only under its lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import posix
import time
from typing import Any, Iterator

from .. import report
from ..errors import ignoring
from ..filesystem import host, mounts, scratch
from ..filesystem.versions import Version
from ..pathnames import basename, dirname, join
from ..publishing import transfer

FORMAT = 1
FOLDER = "copies"

# How a copy is being written, from least to most disruptive. Only an UPDATE is ever seen half done.
APPEND, STREAM, UPDATE = "append", "stream", "update"
# Why an entry is no longer in use: publishing it failed, or its writer died in the middle of an update.
KEPT, TORN = "kept", "torn"
# The name of a copy of an SQLite database, whose commits outlive a writer that died in the middle of an update.
REPLICA = "sqlite-replica"
# More than one tick of any clock that the kernel stamps files with.
_CLOCK_TICK_NS = 20_000_000


@dataclasses.dataclass
class Record:
    target: str | None  # None once the file has been deleted
    mount: list[str]
    name: str
    access: str
    boot: str
    version: int = FORMAT
    is_tree: bool = False
    state: str | None = None
    permissions: int = 0o666
    expendable: bool = False
    # The file on the mount, and the copy's size and time, when they last agreed.
    base: Version | None = None
    synced: list[int] | None = None
    # Of the copy, if it may be mapped: writes through a mapping do not always change its time.
    checksum: int | None = None
    # The mount has rows that the copy lacks.
    diverged: bool = False
    # An append under way: the size of the file on the mount, and the end of the rows being added.
    appending: list[int] | None = None
    published_at: float = 0.0
    publish_seconds: float = 0.0
    # Tokens of the processes that write it. A dead one among them means that it may be half done.
    writers: list[str] = dataclasses.field(default_factory=list)
    # For a tree: what each file on the mount must still be, and the order of publishing.
    bases: dict[str, Version | None] = dataclasses.field(default_factory=dict)
    order: list[str] = dataclasses.field(default_factory=list)

    def is_mounted(self) -> bool:
        """If not, the target's path leads to another filesystem now."""
        return _mount_line(str(self.target)) == self.mount

    def require_mounted(self) -> None:
        if not self.is_mounted():
            raise report.error(errno.ENODEV, f"{self.mount[0]} is not mounted as it was", self.target)


class Entry:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.data = join(folder, "data")
        self.table = join(dirname(dirname(folder)), "locks")

    def create(self, target: str, access: str, **fields: Any) -> Record:
        posix.mkdir(self.folder, 0o700)
        posix.mkdir(self.data, 0o700)
        record = Record(target, _mount_line(target), basename(target), access, host.boot(), **fields)
        record.writers.append(own_token(self.table))
        self.save(record)
        return record

    def read(self) -> Record | None:
        """None if the entry is gone, or is not in a format that this version knows."""
        fields = scratch.load(join(self.folder, "record.json"))
        if not isinstance(fields, dict) or fields.get("version") != FORMAT:
            return None
        record = Record(**fields)
        record.base = record.base and Version(*record.base)
        record.bases = {name: base and Version(*base) for name, base in record.bases.items()}
        return record

    def save(self, record: Record) -> None:
        scratch.save(join(self.folder, "record.json"), vars(record))

    @contextlib.contextmanager
    def locked(self) -> Iterator[Record | None]:
        with host.exclusive(self.folder, self.table):
            yield self.read()

    def lost_a_writer(self, record: Record) -> bool:
        return not all(host.is_held(token, self.table) for token in record.writers)

    def set_aside(self, record: Record, state: str) -> None:
        """Take the entry out of use and keep its data."""
        self.unindex(record)
        record.state = state
        with ignoring():  # on a full disk the old record still leads to the data
            for parent, _, names in os.walk(self.data) if state == KEPT else ():
                for name in names:
                    descriptor = posix.open(join(parent, name), os.O_RDONLY)
                    posix.fsync(descriptor)
                    posix.close(descriptor)
            self.save(record)

    def remove(self, record: Record) -> None:
        self.unindex(record)
        with contextlib.suppress(FileNotFoundError):
            posix.unlink(join(self.folder, "record.json"))
        scratch.remove_tree(self.folder)

    def index(self, target: str) -> None:
        """Make this the entry that opens of `target` share."""
        link = join(self.folder, "link")
        posix.symlink(basename(self.folder), link)
        posix.rename(link, _index_path(dirname(self.folder), target))

    def unindex(self, record: Record) -> None:
        if record.target:
            link = _index_path(dirname(self.folder), record.target)
            with contextlib.suppress(FileNotFoundError):
                if posix.readlink(link) == basename(self.folder):
                    posix.unlink(link)

    def age(self) -> float:
        return time.time() - posix.stat(self.folder).st_mtime


def new_folder() -> str:
    return join(scratch.folder(FOLDER), host.new_token())


def indexed_folder(target: str) -> str | None:
    try:
        parent = join(scratch.root(), FOLDER)
        return join(parent, posix.readlink(_index_path(parent, target)))
    except OSError:
        return None


def folder_holding(local: str) -> str | None:
    """The entry whose data includes a local path, if there is one."""
    root, found, rest = local.partition(f"/fsshim-{os.geteuid()}/{FOLDER}/")
    return root + found + rest.partition("/")[0] if found else None


def all_folders(root: str) -> list[str]:
    try:
        return [entry.path for entry in posix.scandir(join(root, FOLDER)) if not entry.is_symlink()]
    except FileNotFoundError:
        return []


def stamp(local: str) -> list[int]:
    found = posix.stat(local)
    return [found.st_size, found.st_mtime_ns]


def backdate(local: str, mtime_ns: int | None = None) -> list[int]:
    """Date a file a moment back, so that even a write within the same tick changes its stamp."""
    mtime_ns = min(mtime_ns or posix.stat(local).st_mtime_ns, time.time_ns() - _CLOCK_TICK_NS)
    posix.utime(local, ns=(mtime_ns, mtime_ns))
    return [posix.stat(local).st_size, mtime_ns]


def fetch(pieces: dict[str, transfer.Piece], target: str) -> None:
    """Write each piece of `target`, or of the files that go with it, to the start of a local path."""
    total = transfer.length(list(pieces.values()))
    require_room(total, target)
    with transfer.Progress(f"fetching {target}", total) as progress:
        for local, piece in pieces.items():
            with transfer.closing(posix.open(local, os.O_WRONLY | os.O_CREAT, 0o600)) as descriptor:
                transfer.pour(piece, descriptor, progress)


def require_room(size: int, target: str) -> None:
    if size > scratch.free_bytes():
        raise no_room(target)


def no_room(target: str) -> OSError:
    advice = f"it needs a local copy, and {scratch.root()} has no room; set FSSHIM_SCRATCH to a larger disk"
    return report.error(errno.ENOSPC, advice, target)


def own_token(table: str) -> str:
    """A name that this process holds a lock on for as long as it lives."""
    key = (os.getpid(), table)
    if key not in _tokens:
        token = host.new_token()
        host.HostLock(table).acquire(token)
        _tokens.setdefault(key, token)
    return _tokens[key]


def _mount_line(target: str) -> list[str]:
    mount = mounts.mount_of(target)
    return [mount.point, mount.type, mount.source]


def _index_path(parent: str, target: str) -> str:
    return f"{parent}/for-{host.digest(target, mounts.mount_of(target).device)}"


_tokens: dict[tuple[int, str], str] = {}

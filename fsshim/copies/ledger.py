"""What is written down about a copy, and every change that can be made to that. No other file assigns to a ledger."""

from __future__ import annotations

import errno
from typing import Any

from ..base import report, system
from ..filesystem import mounts
from ..filesystem.versions import Version
from .state import Content, Kind

FORMAT = 1

# How a copy is being written, from least to most disruptive.
APPEND, STREAM, UPDATE = "append", "stream", "update"
# Format 1 has no field for a database, and gives its copy this name instead.
REPLICA = "sqlite-replica"

_KINDS = {APPEND: Kind.LOG, STREAM: Kind.FILE, UPDATE: Kind.UPDATE}
_UNKNOWN_CHECKSUM = -1


class Ledger:
    """Earlier releases may share the scratch folder, and know exactly these fields. Anything else is a note."""

    target: str | None  # None once the file has been deleted
    mount: list[str]
    name: str
    access: str
    boot: str
    version: int
    is_tree = False
    # "torn" or "kept" once it is out of use
    state: str | None = None
    permissions = 0o666
    # The mount holds nothing that a spare would have to protect.
    expendable = False
    # The file on the mount, and the copy's size and time, when they last agreed.
    base: Version | None = None
    synced: list[int] | None = None
    # Of the copy, if it may be mapped: writes through a mapping do not always change its time.
    checksum: int | None = None
    # The mount has rows that the copy lacks.
    diverged = False
    # An append under way: where its rows go in the file on the mount, and where they end in the copy.
    appending: list[int] | None = None
    # Of the last attempt, and of the last one that worked.
    published_at = 0.0
    publish_seconds = 0.0
    # Tokens of the processes that write it.
    writers: list[str]
    # By name, what else each file on the mount may be, and for a tree the order of publishing.
    bases: dict[str, Version | None]
    order: list[str]

    def __init__(self, **fields: Any) -> None:
        vars(self).update({"version": FORMAT, "writers": [], "bases": {}, "order": [], **fields})
        self.base = self.base and Version(*self.base)
        self.bases = {name: base and Version(*base) for name, base in self.bases.items()}

    # What the fields mean

    @property
    def kind(self) -> Kind:
        return Kind.TREE if self.is_tree else Kind.DATABASE if self.name == REPLICA else _KINDS[self.access]

    @property
    def set_aside_as(self) -> Content | None:
        return Content[self.state.upper()] if self.state else None

    @property
    def is_mapped(self) -> bool:
        return self.checksum is not None

    @property
    def was_published(self) -> bool:
        return bool(self.publish_seconds)

    @property
    def was_interrupted(self) -> bool:
        """Whether a publish began and did not end, so that the mount may hold any stage of it."""
        return bool(self.bases or self.appending)

    @property
    def synced_size(self) -> int:
        return self.synced[0] if self.synced else 0

    def is_mounted(self) -> bool:
        """If not, the target's path leads to another filesystem now."""
        return mount_line(str(self.target)) == self.mount

    def require_mounted(self) -> None:
        if not self.is_mounted():
            raise report.error(errno.ENODEV, f"{self.mount[0]} is not mounted as it was", self.target)

    # Its users

    def note_writers(self, tokens: list[str]) -> None:
        self.writers = tokens

    def note_access(self, access: str) -> None:
        self.access = access

    def note_mapping(self, checksum: int | None) -> None:
        self.checksum = _UNKNOWN_CHECKSUM if checksum is None else checksum

    def note_unmapping(self) -> None:
        self.checksum = None

    def give_up_old_contents(self) -> None:
        self.expendable = not self.was_published

    # Its names

    def retarget(self, target: str | None) -> None:
        self.target = target and str(target)

    def rename(self, name: str) -> None:
        self.name = name

    def set_aside(self, content: Content) -> None:
        self.state = content.name.lower()

    def take_back(self) -> None:
        self.state = None

    # What the mount has

    def note_base(self, base: Version | None) -> None:
        self.base = base

    def note_time_on_mount(self, mtime_ns: int) -> None:
        self.base = self.base and self.base._replace(mtime_ns=mtime_ns)

    def note_synced(self, stamp: list[int] | None) -> None:
        self.synced = stamp

    def note_level(self, base: Version, stamp: list[int]) -> None:
        """The mount has exactly what the copy had at `stamp`."""
        self.base, self.synced, self.diverged = base, stamp, False

    # Publishing

    def note_bases(self, bases: dict[str, Version | None]) -> None:
        self.bases = bases

    def note_order(self, names: list[str]) -> None:
        self.order = names

    def start_adding(self, start: int, end: int, position: int, is_level: bool) -> None:
        """The copy's bytes from `start` to `end` are about to go to `position` on the mount."""
        self.synced, self.appending, self.diverged = [start, 0], [position, end], not is_level

    def finish_adding(self, base: Version, end: int) -> None:
        self.base, self.synced = base, [end, 0]

    def note_attempt(self) -> None:
        self.published_at = system.now()

    def note_published(self, started: float) -> None:
        self.published_at, self.publish_seconds = system.now(), system.now() - started
        self.expendable, self.appending, self.bases = False, None, {}


def mount_line(target: str) -> list[str]:
    mount = mounts.mount_of(target)
    return [mount.point, mount.type, mount.source]

"""Recovery records: what a writer was about to do, kept on the mount until it is done.

Anyone who can write the folder can write a record, so nothing in one is believed unchecked.
"""

from __future__ import annotations

import _io
import contextlib
import errno
import json
import os
import stat
from typing import Any, Iterable, NamedTuple

from ..base import report, system
from ..base.errors import attempt
from ..base.pathnames import dirname, folders_up, is_within, join
from ..filesystem import hidden, kinds, mounts, probe, scratch
from ..filesystem.versions import Version
from . import activity

FORMAT = 1
SUFFIX = hidden.RECORD_SUFFIX
# A whole `source` takes the place of `target`.
FILE, LINK, FOLDER = "file", "link", "folder"
# `target` is being written from outside the mount. Its `new` version has the checksum of the first bytes.
WRITE = "write"
HEAD_BYTES = 4096

_SIZE_LIMIT = 256 << 20
_QUIET_SECONDS = 1.0
_WRITING_SECONDS = 0.2


class _Memory:
    """What this process has seen of records."""

    def __init__(self) -> None:
        self.quiet_until: dict[str, float] = {}  # by folder: until when it is believed to have none
        self.notes: list[str] = []
        self.untrusted: set[str] = set()


_memory = _Memory()


class Step(NamedTuple):
    kind: str
    source: str | None
    target: str
    new: Version | None = None
    old: Version | None = None


class Record(NamedTuple):
    path: str
    locks: list[str]
    steps: list[Step]

    def touches(self, path: str) -> bool:
        """Whether the work is on `path`, inside it, or on a tree that holds it."""
        return any(
            is_within(path, name) or is_within(name, path)
            for step in self.steps
            for name in (step.source, step.target)
            if name
        )


class Untrusted(Exception):
    """A record that is left alone, and why."""


class Foreign(Untrusted):
    """Another user wrote it."""


def folder_for(locks: list[str], steps: list[Step]) -> str:
    names = [name for step in steps for name in (step.source, step.target) if name]
    return next(
        top for top in folders_up(dirname(locks[0]), "/") if all(is_within(dirname(n), top) for n in names + locks)
    )


def plan(locks: list[str], steps: list[Step]) -> Record:
    path = join(folder_for(locks, steps), hidden.WORK_FOLDER, hidden.name_for(locks[-1]) + SUFFIX)
    return Record(path, locks, steps)


def write(record: Record) -> None:
    """If it fails, the caller removes the record."""
    path, locks, steps = record
    inside = len(dirname(dirname(path)).rstrip("/")) + 1
    content = {
        "version": FORMAT,
        "locks": [name[inside:] for name in locks],
        "steps": [
            {**step._asdict(), "source": step.source and step.source[inside:], "target": step.target[inside:]}
            for step in steps
        ],
    }

    def store() -> None:
        file = _io.open(path, "wb")
        try:
            file.write(json.dumps(content).encode())
            file.close()
        except BaseException:  # Mountpoint cannot delete it while it is open
            attempt(file.close)
            raise

    hidden.write(path, store)


def remove(path: str) -> None:
    attempt(hidden.discard, path)  # finishing finished work does no harm, so the record can stay


def read(path: str) -> Record | None:
    """None if it is gone or still empty, which means that nothing was touched."""
    try:
        found = system.lstat(path)
        if not stat.S_ISREG(found.st_mode) or found.st_size > _SIZE_LIMIT:
            raise Untrusted("it is not a record")
        text = mounts.read_file(path)
    except FileNotFoundError:
        return None
    except PermissionError as error:
        if error.errno == errno.EPERM and kinds.has(path, kinds.Quirk.UPLOAD_BLOCKS_NAME):  # it is still being written
            return None
        raise Untrusted(f"it cannot be read: {error.strerror}") from error
    if not text:
        return None
    folder = dirname(dirname(path))
    try:
        content = json.loads(text)
        if content["version"] != FORMAT:
            raise Untrusted(f"it is in format {content['version']!r:.20}, from a newer fsshim")
        steps = [_step(folder, **fields) for fields in content["steps"]]
        record = Record(path, [_inside(folder, name) for name in content["locks"]], steps)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Untrusted("it is damaged") from error
    if not record.locks:
        raise Untrusted("it is damaged")
    return record


def check_paths(record: Record, is_asked: bool) -> None:
    """Before acting: no link leads out of the folder, and the author could have done the work."""
    names = {name for step in record.steps for name in (step.source, step.target) if name} | {*record.locks}
    parents = set()
    for parent in {dirname(name) for name in (*names, record.path)}:
        while not system.access(parent, os.F_OK):
            parent = dirname(parent)
        if mounts.real_path(parent) != parent:
            raise Untrusted("it points outside its folder, through a link")
        parents.add(parent)
    for step in record.steps:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            mode = system.lstat(step.source or step.target).st_mode
            if not {LINK: stat.S_ISLNK, FOLDER: stat.S_ISDIR}.get(step.kind, stat.S_ISREG)(mode):
                raise Untrusted(
                    "it points outside its folder, through a link" if stat.S_ISLNK(mode) else "it is damaged"
                )
    author = system.lstat(record.path).st_uid
    if author != os.geteuid():
        # Many mounts show one owner for everything.
        if not is_asked and author != system.stat(mounts.mount_of(record.path).point).st_uid:
            raise Foreign(
                f"it is another user's; `{report.command('recover', dirname(dirname(record.path)))}` acts on it"
            )
        for name in names | parents:
            found = attempt(system.lstat, name)
            if found and found.st_uid != author and not (is_asked and name in parents and found.st_mode & 0o002):
                raise Foreign("its author does not own the files that it names")


def paths_in(folder: str) -> list[str]:
    work = join(folder, hidden.WORK_FOLDER)
    descriptor = attempt(system.open, work, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if descriptor is None:
        return []
    try:
        return [join(work, name) for name in sorted(attempt(system.listdir, descriptor) or ()) if name.endswith(SUFFIX)]
    finally:
        system.close(descriptor)


def may_touch(path: str, is_file: bool = False) -> bool:
    """Whether interrupted work on this mount could affect `path`. A file that is there is whole if renames work."""
    needed = ("rename", "replace") if is_file else probe.RENAMING
    return not mounts.mount_of(path).read_only and not probe.known_to_work(path, *needed)


def touching(path: str, fresh: bool = False, inside: bool = False) -> list[Record]:
    """The records about `path`, from its folder and those above; with `inside`, from `path` itself too.

    Each look is a request to the mount, so a folder is not asked again for a second unless this host has been at
    work. With `fresh`, the nearest one is asked in any case.
    """
    mount = mounts.mount_of(path)
    if mount.read_only or not (fresh or may_touch(path)):
        return []
    nearest = path if inside else dirname(path)
    now, at_work = system.now(), attempt(activity.is_host_at_work, mount)
    noted = f"{attempt(scratch.root)}/{activity.NOTES}"
    notes = hidden.names_in(noted) if system.access(noted, os.F_OK) else []
    if at_work or notes != _memory.notes or len(_memory.quiet_until) > 50_000:
        _memory.quiet_until.clear()
        _memory.notes = notes
    found: list[Record] = []
    for folder in folders_up(nearest, mount.point):
        if _memory.quiet_until.get(folder, 0.0) < now or (fresh and folder == nearest):
            paths = paths_in(folder)
            _memory.quiet_until[folder] = 0.0 if paths or at_work else now + _QUIET_SECONDS
            found += [record for record in _trusted(paths) if record.touches(path)]
    return found


def may_be_hiding(path: str) -> bool:
    """Whether a name that is missing may be in the middle of a move, or of one that ended this instant."""
    if not may_touch(path):
        return False
    notes = attempt(lambda: system.stat(join(scratch.root(), activity.NOTES)))
    return bool(touching(path)) or (notes is not None and abs(system.wall_time() - notes.st_mtime) < _QUIET_SECONDS)


def distrust(path: str, reason: Untrusted) -> None:
    _memory.untrusted.add(path)
    report.notice(path, "record", f"is left alone: {reason}")


def _trusted(paths: list[str]) -> Iterable[Record]:
    for path in paths:
        try:
            record = None if path in _memory.untrusted else _read_when_whole(path)
        except Untrusted as reason:
            distrust(path, reason)
            continue
        if record:
            yield record


def _read_when_whole(path: str) -> Record | None:
    for _ in system.attempts(_WRITING_SECONDS, longest_pause=0.1):
        with contextlib.suppress(Untrusted):  # it may be half written
            return read(path)
    return read(path)


def _step(folder: str, kind: str, source: Any, target: Any, new: Any, old: Any) -> Step:
    versions = [None if version is None else Version(*version) for version in (new, old)]
    for size, *others in filter(None, versions):
        if type(size) is not int or {type(number) for number in others} - {int, type(None)}:
            raise ValueError(versions)
    if kind not in (FILE, LINK, FOLDER, WRITE) or (source is None) != (kind == WRITE) or source == target:
        raise ValueError(kind)
    if kind in (FILE, WRITE) and new is None:
        raise ValueError(new)
    return Step(kind, None if source is None else _inside(folder, source), _inside(folder, target), *versions)


def _inside(folder: str, name: Any) -> str:
    if not isinstance(name, str) or "\0" in name:
        raise ValueError(name)
    os.fsencode(name)
    if {"", ".", ".."} & set(name.split("/")):
        raise Untrusted("it points outside its folder")
    return join(folder, name)

"""Which of the job's descriptors are one open file description.

On a copy, the pin that fdinfo shows tells. On a mount kcmp does, but a container may forbid that, and it needs both
descriptors to be open still. So it is also worked out: every open is trapped, and a descriptor that no open accounts
for is a duplicate, of the one that the parent has at that number or else of the latest with the same access mode.
"""

from __future__ import annotations

import collections
import os
import threading
from typing import Iterable, NamedTuple

from ..base import system
from ..base.errors import attempt
from ..copies import attaching, entries
from ..copies.copy import Copy
from ..filesystem import mounts
from . import processes, seccomp
from .caller import Call, LeftToKernel

_REMEMBERED_OPENS, _REMEMBERED_DESCRIPTORS = 10_000, 4096

_mutex = threading.RLock()
# (process, number) -> what is there, and how it looked when it was last seen
_known: dict[tuple[int, int], tuple[Description, Sighting]] = {}
# (process, real path) -> the threads that have opened it, once for each descriptor that has not been seen yet
_opens: collections.OrderedDict[tuple[int, str], list[int]] = collections.OrderedDict()


class Sighting(NamedTuple):
    link: str
    name: str
    access: int
    inode: tuple[str, ...]
    pin: tuple[str, ...]


class Description:
    """It stays the same object through dup, fork, rename and a move to a copy."""

    def __init__(self, first: Sighting) -> None:
        # The real path. That of a deleted copy has no slash in front.
        self.name = first.name
        self.copy: Copy | None = None
        self.access = first.access
        self.pins: set[tuple[str, ...]] = set()
        self.places: set[tuple[int, int]] = set()

    def is_at(self, process: int, number: int) -> bool:
        with _mutex:
            return _at(process, number) is self

    def is_open(self) -> bool:
        with _mutex:
            for _ in range(2):  # a fork can slip past one search
                if any(_at(*place) is self for place in list(self.places)):
                    return True
                _search(self.name, processes.descendants(), self)
            return bool(self.places)

    def find(self, among: Iterable[int]) -> list[tuple[int, int]]:
        """Search these processes, parents first, and return every process and number at which it is now known."""
        with _mutex:
            any(_at(*place) is self for place in list(self.places))  # which follows a rename
            _search(self.name, among, self)
            return sorted(self.places)


def of(call: Call, number: int) -> Description:
    with _mutex:
        if not _at(call.process, number):
            seen = _look(call.process, number)
            if seen:
                _search(seen.name, processes.lineage(call.process))
        found = _at(call.process, number)
        if not found:
            raise LeftToKernel
        return found


def is_known(process: int, number: int) -> bool:
    with _mutex:
        return _at(process, number) is not None


def add(call: Call, number: int) -> Description:
    """The supervisor has just answered an open with this descriptor."""
    with _mutex:
        seen = _look(call.process, number)
        if not seen:
            raise LeftToKernel
        _opens.pop((call.process, seen.name), None)
        return _record(call.process, number, Description(seen), seen)


def before_open(call: Call, name: str) -> None:
    """Account for the descriptors that the file has now, so that the new one can be told from them."""
    with _mutex:
        is_followed = any(description.name == name for description, _ in _known.values())
        if is_followed:
            _search(name, processes.descendants())
        threads = _opens.pop((call.process, name), [])
        if is_followed:  # this thread's earlier opens have been seen or closed
            threads = [thread for thread in threads if thread != call.thread]
        _opens[call.process, name] = [*threads[-63:], call.thread]
        if len(_opens) > _REMEMBERED_OPENS:
            _opens.popitem(last=False)


def _at(process: int, number: int) -> Description | None:
    description, before = _known.get((process, number), (None, None))
    if not description or not before:
        return None
    if not before.pin and processes.link(process, number) == before.link:
        return description
    seen = _look(process, number)
    if not seen:  # it may be on its way to a copy that has no ledger yet
        return description if not before.pin and entries.folder_holding(processes.link(process, number) or "") else None
    is_same = seen.pin == before.pin if seen.pin and before.pin else before.inode == seen.inode
    # fsshim may have moved it between the mount and a copy, or to the file that was published in its place.
    has_moved = seen.name == description.name and not (seen.pin and before.pin)
    return _record(process, number, description, seen) if is_same or has_moved else None


def _search(name: str, among: Iterable[int], wanted: Description | None = None) -> None:
    candidates = [description for description, _ in _known.values() if description.name == name]
    candidates += [wanted] if wanted and wanted not in candidates else []
    is_crowded = len(_known) > _REMEMBERED_DESCRIPTORS
    for place, (description, _) in list(_known.items()):
        if (is_crowded or description in candidates) and not _at(*place):
            _forget(place)
    for process in among:
        numbers = [n for n in processes.descriptors(process) if _real_name(processes.link(process, n)) == name]
        unknown = {n: seen for n in numbers if not _at(process, n) and (seen := _look(process, n))}
        if unknown:
            _identify(process, unknown, candidates, _opens.get((process, name), []))


def _identify(process: int, unknown: dict[int, Sighting], candidates: list[Description], opens: list[int]) -> None:
    parent = processes.parent(process)
    inherited = {number: _at(parent, number) for number in unknown}
    for number in sorted(unknown, key=lambda number: not inherited[number]):
        seen, parents = unknown.pop(number), inherited[number]
        verdicts = {description: _is_same(description, process, number) for description in candidates}
        possible = [description for description in candidates if verdicts[description] is not False]
        if seen.pin:
            alike = [description for description in candidates if seen.pin in description.pins]
        elif any(verdicts.values()):
            alike = [parents] if parents and verdicts.get(parents) else list(filter(verdicts.get, candidates))
        elif parents in possible and parents and parents.access == seen.access and len(unknown) >= len(opens):
            alike = [parents]
        elif opens:
            alike = []
        else:
            alike = [description for description in possible if description.access == seen.access]
            alike.sort(key=lambda description: any(place[0] in (process, parent) for place in description.places))
        if not alike:
            del opens[:1]
            candidates.append(Description(seen))
        _record(process, number, (alike or candidates)[-1], seen)


def _is_same(description: Description, process: int, number: int) -> bool | None:
    """None if the kernel does not say. It cannot once some of the descriptors have moved to a copy."""
    orders = [attempt(seccomp.syscall, "kcmp", other, process, 0, at, number) for other, at in description.places]
    return True if 0 in orders else None if not orders or None in orders or description.copy else False


def _record(process: int, number: int, description: Description, seen: Sighting) -> Description:
    _forget((process, number))
    _known[process, number] = description, seen
    description.places.add((process, number))
    description.name = seen.name
    folder = entries.folder_holding(seen.link)
    if folder:
        description.copy = Copy(folder)
        description.pins.add(seen.pin)
    return description


def _forget(place: tuple[int, int]) -> None:
    if place in _known:
        _known.pop(place)[0].places.discard(place)


def _look(process: int, number: int) -> Sighting | None:
    link = processes.link(process, number)
    name, about = _real_name(link), processes.fields(f"/proc/{process}/fdinfo/{number}")
    if processes.link(process, number) != link:  # the two may be about different files
        return _look(process, number)
    if not link or not name or not about:
        return None
    # Before Linux 5.14 fdinfo has no inode.
    inode = about.get("ino") or [str(getattr(attempt(system.stat, f"/proc/{process}/fd/{number}"), "st_ino", ""))]
    locks = about.get("lock", [])
    pin = locks[locks.index("OFDLCK") :][5:6] if "OFDLCK" in locks and entries.folder_holding(link) else []
    return Sighting(link, name, int(about["flags"][0], 8) & os.O_ACCMODE, (*about["mnt_id"], *inode), tuple(pin))


def _real_name(link: str | None) -> str | None:
    """None for what is no file, and for a copy that is still being made."""
    if not link or link[0] != "/":
        return None
    # Publishing may replace the file that a reader has open, which is still the same file to the job.
    path = link[: -len(mounts.DELETED)] if link.endswith(mounts.DELETED) else link
    staged = attaching.target_of(path)
    if staged:
        return staged[1] or f"deleted {path}"
    return None if entries.folder_holding(path) else path

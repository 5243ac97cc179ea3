"""Names that a mount shows late, or forgets. Nothing is asked of it until a call has found a name missing."""

from __future__ import annotations

from itertools import islice
from typing import Callable, Iterable, TypeVar

from ..base import report, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, folders_up, is_within
from . import kinds, mounts

Result = TypeVar("Result")

# How long after a rename its target is waited for. If no listing has it either, somebody may have taken it.
_LISTED_SECONDS, _UNLISTED_SECONDS = 5.0, 1.0
# A name that is asked for again after this long is being polled.
_POLL_SECONDS = 0.7
_LISTING_LIMIT = 1000
_MEMORY = 256


class _Memory:
    """What this process has done to names, and seen of them."""

    def __init__(self) -> None:
        # path -> when it gave a file that name, took a name out of that folder, or first found it missing
        self.arrived: dict[str, float] = {}
        self.emptied: dict[str, float] = {}
        self.missed: dict[str, float] = {}
        # folder -> until when its first names are believed, and those names
        self.listings: dict[str, tuple[float, set[str] | None]] = {}
        # mount point -> whether waiting for a name has ever helped there
        self.waiting_helps: dict[str, bool] = {}


_memory = _Memory()


def renamed(source: str, target: str) -> None:
    removed(source)
    _remember(_memory.arrived, target)


def removed(path: str) -> None:
    _memory.arrived.pop(path, None)
    for folder in [folder for folder in list(_memory.emptied) if is_within(folder, path)]:
        _memory.emptied.pop(folder, None)
    if f"/{mounts.HIDDEN_PREFIX}" not in path:
        _remember(_memory.emptied, dirname(path))


def was_emptied(folder: str) -> bool:
    """Whether this process took a name out of it."""
    return folder in _memory.emptied


def retrying(call: Callable[[], Result], *paths: str) -> Result:
    try:
        return call()
    except FileNotFoundError:
        if not any(map(has_appeared, paths)):
            raise
    return call()


def has_appeared(path: str) -> bool:
    """A call has found `path`, or a folder above it, missing. Return whether to make it again."""
    return await_own(path) or _restore_emptied(path) or _is_missing_only_in_a_cache(path)


def await_own(path: str) -> bool:
    """Wait for the names on the way to `path` that this process has just made. Return whether there were any."""
    names = [name for name in reversed(folders_up(path, "/")) if name in _memory.arrived] if _memory.arrived else []
    return any(_await(name) for name in names)


def arrivals(folder: str) -> list[str]:
    """The names in it that a listing may still lack."""
    since = system.now() - _UNLISTED_SECONDS
    return [path for path, when in list(_memory.arrived.items()) if when > since and dirname(path) == folder]


def keep_folder(folder: str) -> None:
    """On Mountpoint a folder goes with its last object. Making it again writes nothing to the bucket."""
    if _loses_folders(folder):
        with ignoring():
            try:
                system.mkdir(folder)
            except FileNotFoundError:
                for each in reversed(folders_up(folder, mounts.mount_of(folder).point)):
                    attempt(system.mkdir, each)
        _reenter(folder)


def _reenter(folder: str) -> None:
    """Once the kernel has found the working folder missing, getcwd fails even after it is back."""
    here = attempt(system.readlink, "/proc/self/cwd") or ""
    if here.endswith(mounts.DELETED) and is_within(folder, here := here[: -len(mounts.DELETED)]):
        attempt(system.chdir, here)


def _await(name: str) -> bool:
    """Return whether a name that this process has lately made may be there now."""
    renamed_at, point = _memory.arrived.get(name, 0.0), mounts.mount_of(name).point
    is_there = system.now() < renamed_at + _LISTED_SECONDS
    if is_there and _memory.waiting_helps.get(point, True) and not attempt(system.lstat, name):
        is_there = _wait_while_missing(name, renamed_at)
    _memory.arrived.pop(name, None)
    return is_there


def _wait_while_missing(name: str, renamed_at: float) -> bool:
    point = mounts.mount_of(name).point
    for waited in system.attempts():
        if waited:
            mounts.refresh(name)
            if attempt(system.lstat, name):
                break
        listed = _first_names(dirname(name))
        seconds = 0 if listed is None else _LISTED_SECONDS if basename(name) in listed else _UNLISTED_SECONDS
        if system.now() > renamed_at + seconds:
            if waited:  # so a job whose files are taken from it loses a second, once
                _memory.waiting_helps.setdefault(point, False)
            return False
    _memory.waiting_helps[point] = True
    report.fallback(mounts.label(name), "late name", "shows a renamed file late; waiting for it")
    return True


def await_all() -> None:
    """Before a child starts, wait until our renames show and bring back lost folders: the child will not retry.

    This costs requests, so the mount must be known to need it.
    """
    since = system.now() - _LISTED_SECONDS
    _restore([folder for folder, when in list(_memory.emptied.items()) if when > since])
    for name in list(_memory.arrived):
        if (
            _memory.waiting_helps.get(mounts.mount_of(name).point)
            or mounts.assumptions(name).get("fresh-names") is False
        ):
            _await(name)


def _restore_emptied(path: str) -> bool:
    """After a while another process may have removed a folder, so then only a name inside it brings it back."""
    since = system.now() - _LISTED_SECONDS
    near = [name for name, when in list(_memory.emptied.items()) if when > since and is_within(name, dirname(path))]
    return _restore({*near, dirname(path)})


def _restore(folders: Iterable[str]) -> bool:
    lost = [folder for folder in folders if folder in _memory.emptied and _loses_folders(folder)]
    for folder in lost:
        keep_folder(folder)
        _memory.emptied.pop(folder, None)
    return bool(lost)


def _loses_folders(path: str) -> bool:
    return kinds.has(path, kinds.Quirk.FOLDERS_VANISH)


def _is_missing_only_in_a_cache(path: str) -> bool:
    """Listing a folder makes NFS and most FUSE daemons forget which names it lacked."""
    if path in _memory.missed and system.now() < _memory.missed.get(path, 0.0) + _POLL_SECONDS:
        return False
    is_polled, mount = path in _memory.missed, mounts.mount_of(path)
    _remember(_memory.missed, path, 16 * _MEMORY)
    if not is_polled or mounts.assumptions(path).get("fresh-names", kinds.kind_of(mount).known.get("fresh-names")):
        return False
    for name in folders_up(path, mount.point)[:-1]:
        listed = _first_names(dirname(name))
        if listed is not None:
            if basename(name) not in listed and len(listed) < _LISTING_LIMIT:
                return False
            mounts.refresh(name)
            return True
    return False


def _first_names(folder: str) -> set[str] | None:
    """None if it cannot be listed. One listing serves all the names that are polled in a folder."""
    until, names = _memory.listings.get(folder, (0.0, None))
    if until < (started := system.now()):
        names = None
        with ignoring(), system.scandir(folder) as found:
            names = {entry.name for entry in islice(found, _LISTING_LIMIT)}
        if len(_memory.listings) > _MEMORY:
            _memory.listings.clear()
        _memory.listings[folder] = started + max(_POLL_SECONDS / 2, 2 * (system.now() - started)), names
    return names


def _remember(times: dict[str, float], path: str, limit: int = _MEMORY) -> None:
    times.pop(path, None)
    times[str(path)] = system.now()
    for old in list(times)[: limit // 2] if len(times) > limit else ():
        times.pop(old, None)

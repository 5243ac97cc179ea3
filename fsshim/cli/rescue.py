"""`fsshim recover`: looking for interrupted work, wherever it is."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from ..base import report, settings, system
from ..base.pathnames import folders_up, is_within
from ..filesystem import deleted_open, hidden, host, mounts, scratch, versions
from ..locks import choice, claims
from ..publish import activity, records, recovery
from ..publish.recovery import Outcome
from ..sessions import orphans


def from_scratch(dry_run: bool = False) -> Iterator[Outcome]:
    """What this user's dead processes were doing on any mount, and then what they had yet to publish."""
    for root in scratch.existing_roots():
        for note, folder in activity.noted_folders(root):
            if not mounts.mount_of(folder).served:
                continue
            yield from _in_folders([folder], folder, dry_run)
            if not dry_run and not records.paths_in(folder):
                with contextlib.suppress(FileNotFoundError):
                    system.unlink(note)
        yield from _clear_deleted(deleted_open.noted(root), dry_run)
    for outcome in orphans.recover(dry_run):
        if outcome.result != recovery.IN_PROGRESS:
            stays = dry_run or outcome.result in (recovery.LEFT, recovery.FAILED)
            report.record(report.UNPUBLISHED if stays else report.PUBLISHED, outcome.path, text=outcome.detail)
        yield outcome


def from_mount(path: str, dry_run: bool = False) -> Iterator[Outcome]:
    real = mounts.real_path(path)
    # A move between two folders has its record in the folder that holds both.
    above = list(folders_up(os.path.dirname(real), mounts.mount_of(real).point))
    if not versions.version_of(real) and not any(map(records.paths_in, above)):
        system.stat(path)
    yield from _in_folders([*above, *_folders_with_work(real)], real, dry_run)


def _in_folders(folders: list[str], scope: str, dry_run: bool) -> Iterator[Outcome]:
    inside = [folder for folder in folders if is_within(folder, scope)]
    started = system.now()
    spares = {folder: _spares_in(folder) for folder in inside}
    lock_folders = [path for folder in inside for path in _lock_folders_in(folder)]
    above = [folder for folder in folders if folder not in inside]
    _watch_other_hosts([*lock_folders, *_locks_of_records(above, scope)])
    for folder in folders:
        for path in records.paths_in(folder):
            outcome = _recover(path, None if folder in inside else scope, dry_run)
            if outcome:
                yield outcome
    for folder in inside:
        yield from _remove_spares(folder, spares[folder], started, dry_run)
        # The mount's own names are left to it: deleting one would take the file from a reader on another host.
        names = [name for name in hidden.names_in(folder) if name.startswith(deleted_open.PREFIX)]
        yield from _clear_deleted([os.path.join(folder, n) for n in names if deleted_open.is_leftover_name(n)], dry_run)
    if not dry_run:
        for path in lock_folders:
            claims.FolderLease(path).clear_if_dead()
        for folder in inside:
            hidden.tidy(os.path.join(folder, hidden.WORK_FOLDER))
            _remove_dead_probes(folder)


def _clear_deleted(paths: list[str], dry_run: bool) -> Iterator[Outcome]:
    for path in paths:
        was_there = versions.version_of(path)
        if not dry_run and not deleted_open.clear(path):
            yield Outcome(recovery.IN_PROGRESS, path, "it was deleted, and is still open")
        elif was_there:
            yield Outcome(recovery.FINISHED, path, "it was deleted while it was open")


def _locks_of_records(folders: list[str], about: str) -> Iterator[str]:
    for path in (path for folder in folders for path in records.paths_in(folder)):
        with contextlib.suppress(records.Untrusted, OSError):
            record = records.read(path)
            if record and record.touches(about):
                yield from (claims.folder_for(name, choice.PUBLISH) for name in record.locks)


def _watch_other_hosts(lock_folders: list[str]) -> None:
    """Until each claim has been renewed, or silent for its lease. All the leases run out together."""
    leases = [claims.FolderLease(path) for path in lock_folders]
    doubtful = {lease: names for lease in leases if (names := lease.in_doubt())}
    if doubtful:
        report.warn("watching the locks of other hosts, for one lease at most, to see whether they are alive")
    for _ in system.attempts(longest_pause=0.1):
        doubtful = {lease: same for lease, names in doubtful.items() if (same := names & lease.in_doubt())}
        if not doubtful:
            return


def _recover(path: str, about: str | None, dry_run: bool) -> Outcome | None:
    try:
        record = records.read(path)
        if record is None and about is None:
            _remove_empty_record(path, dry_run)
        elif record and (about is None or record.touches(about)):
            return recovery.recover(record, is_asked=True, dry_run=dry_run)
    except records.Untrusted as reason:
        return Outcome(recovery.LEFT, path, str(reason)) if about is None else None
    except OSError as error:
        return Outcome(recovery.FAILED, path, str(error))
    return None


def _remove_empty_record(path: str, dry_run: bool) -> None:
    # A live writer fills it at once.
    if not dry_run and not system.wait_until(lambda: records.read(path), 1, longest_pause=0.25):
        records.remove(path)


def _remove_spares(folder: str, before: dict[str, int], seen_at: float, dry_run: bool) -> Iterator[Outcome]:
    """A spare that no record names is an upload that never finished. The file it was for is untouched."""
    spares = {path: size for path, size in _spares_in(folder).items() if path in before}
    foreign = [path for path in spares if host.identity() not in os.path.basename(path)]
    if foreign:
        wait = settings.current().lease - (system.now() - seen_at)
        if wait > 0:
            report.warn(f"watching another host's upload in {folder} for {wait:.0f} s, to see whether it is alive")
            system.sleep(wait)
    now = _spares_in(folder)
    is_locked = bool(foreign) and _has_live_publisher(folder)
    for path in spares:
        token = os.path.basename(path).split(".")[2]
        growing = any(token in name and before.get(name) != size for name, size in now.items())
        if (growing or is_locked) if path in foreign else host.is_held(token):
            yield Outcome(recovery.IN_PROGRESS, path, "its writer is alive")
        elif path in now and not _may_be_named(path, folder):
            if not dry_run:
                hidden.discard(path)
            if now[path] or not versions.version_of(path):
                yield Outcome(recovery.ROLLED_BACK, path, "an upload that never finished")


def _has_live_publisher(folder: str) -> bool:
    """An upload can stall for longer than a lease while its lock is still being renewed."""
    paths = [path for path in _lock_folders_in(folder) if path.endswith(f".{choice.PUBLISH}")]
    return any(claims.FolderLease(path).has_live_claims() for path in paths)


def _remove_dead_probes(folder: str) -> None:
    """A probe lasts seconds. The margin is for clocks that disagree."""
    for name in hidden.names_in(folder):
        version = versions.version_of(os.path.join(folder, name)) if name.startswith(mounts.PROBE_PREFIX) else None
        if version and system.wall_time_ns() - (version.mtime_ns or 0) > 24 * 3600 * 10**9:
            hidden.remove_tree(os.path.join(folder, name))


def _may_be_named(spare: str, folder: str) -> bool:
    for above in folders_up(folder, mounts.mount_of(folder).point):
        for path in records.paths_in(above):
            try:
                record = records.read(path)
            except records.Untrusted:
                return True
            if record and record.touches(spare):
                return True
    return False


def _spares_in(folder: str) -> dict[str, int]:
    work = os.path.join(folder, hidden.WORK_FOLDER)
    if not mounts.is_folder(work):
        return {}
    paths = [os.path.join(work, name) for name in hidden.names_in(work) if hidden.SPARE.fullmatch(name)]
    return {path: version.size for path in paths if (version := versions.version_of(path))}


def _lock_folders_in(folder: str) -> list[str]:
    paths = [os.path.join(folder, name) for name in hidden.names_in(folder) if name.startswith(hidden.LOCK_PREFIX)]
    return [path for path in paths if mounts.is_folder(path)]


def _folders_with_work(top: str) -> Iterator[str]:
    waiting = [top] if mounts.is_folder(top) else []
    while waiting:
        folder = waiting.pop()
        try:
            found = list(system.scandir(folder))
        except (FileNotFoundError, PermissionError) as error:
            report.warn(f"could not look into {folder}: {error.strerror}")
            continue
        if any(hidden.is_hidden(entry.name) for entry in found):
            yield folder
        waiting += [e.path for e in found if e.is_dir(follow_symlinks=False) and not hidden.is_hidden(e.name)]

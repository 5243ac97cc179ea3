"""Finishing or rolling back what a dead writer left on a mount, from the mount alone."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from typing import Iterator, NamedTuple

from .. import locks
from ..base import report, runtime, system
from ..base.errors import ignoring
from ..base.pathnames import join, split
from ..filesystem import deleting, hidden, host, mounts, standbys, supervision, unfinished, versions
from . import activity, records, steps
from .records import FILE, FOLDER, WRITE, Record, Step

FINISHED = "finished"
ROLLED_BACK = "rolled back"
KEPT_BOTH = "kept both"
IN_PROGRESS = "in progress"
LEFT = "left alone"
FAILED = "failed"


class Outcome(NamedTuple):
    result: str
    path: str
    detail: str


@contextlib.contextmanager
def publish_lock(*paths: str) -> Iterator[None]:
    """Keep other writers away from `paths`, with no half-done work on them."""
    while True:
        with supervision.own_work(), locks.holding(paths):
            for path in paths:
                standbys.ask_to_end(path, runtime.PATIENCE_SECONDS)
            if not any(records.touching(path, fresh=records.may_touch(path)) for path in paths):
                yield
                return
        for path in paths:
            settle(path, fresh=True)


def settle(path: str, fresh: bool = False, inside: bool = False) -> bool:
    """Wait for work in progress on `path`, or finish it if its writer died. Return whether there was any."""
    found = records.touching(path, fresh, inside)
    for record in found:
        try:
            outcome = recover(record)
        except records.Untrusted as reason:
            if isinstance(reason, records.Foreign):
                _await_other_user(record)
            if versions.version_of(record.path):
                records.distrust(record.path, reason)
            continue
        except OSError as error:
            if error.errno:
                report.explained(error, f"could not finish the interrupted work that {record.path} describes")
            raise
        if outcome:
            report.warn(f"{outcome.path}: {outcome.result}: {outcome.detail}")
    return bool(found)


def _await_other_user(record: Record) -> None:
    mount = mounts.mount_of(record.path)
    system.wait_until(lambda: not activity.is_host_at_work(mount) or not versions.version_of(record.path))


def open_whole(path: str, flags: int) -> int:
    """Open `path` for reading, and never a file that a copy has yet to fill."""
    retries = -1
    while True:
        retries += 1
        whole = whole_version(path)
        before = records.touching(path)
        try:
            descriptor = unfinished.retrying(functools.partial(system.open, whole, flags), whole)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EPERM):  # Mountpoint's answer while a file is being written
                raise
            if retries and records.touching(path) == before:  # the first time, a move may have ended this instant
                raise
            continue
        try:
            # Read after the open, so that a move which starts in between is seen too.
            if whole != path or (found := records.touching(path)) == [] or (retries > 2 and found == before):
                return descriptor
        except BaseException:
            system.close(descriptor)
            raise
        system.close(descriptor)


def whole_version(path: str) -> str:
    """Where to read `path`. If interrupted work cannot be finished, as on a full mount, that is its source."""
    try:
        settle(path)
    except OSError as error:
        if error.errno is None:
            raise
        for step in (step for record in records.touching(path) for step in record.steps if step.target == path):
            if step.source is None:
                raise
            if versions.matches(step.source, step.new):
                return step.source
    return path


def recover(record: Record, is_asked: bool = False, dry_run: bool = False) -> Outcome | None:
    """None means that it was finished meanwhile. A person who `is_asked` is not kept waiting for a live writer."""
    name = record.locks[-1]
    try:
        records.check_paths(record, is_asked)
        with supervision.own_work(), locks.holding(record.locks, not is_asked, dry_run):
            if records.read(record.path) != record:
                return None
            if record.steps and record.steps[0].kind == WRITE:
                outcome = _roll_back(record, dry_run)
            else:
                outcome = _roll_forward(record, dry_run)
            if not dry_run:
                hidden.discard(record.path)
            return outcome
    except BlockingIOError:
        return Outcome(IN_PROGRESS, name, "its writer is alive")
    except FileNotFoundError:
        if versions.version_of(record.path):
            raise
        return None


def aside(path: str, reason: str) -> str:
    """A visible, unused name beside `path`, which no pattern for finished files will match."""
    folder, name = split(path)
    return join(folder, f"{os.fsdecode(os.fsencode(name)[:200])}.{reason}-{host.new_token()[:6]}")


def _roll_forward(record: Record, dry_run: bool) -> Outcome:
    remaining = [step for step in record.steps if steps.is_left_to_do(step)]
    blocked = [step for step in remaining if step.kind != FOLDER and not _may_repeat(step)]
    detail = "an interrupted move"
    if blocked and steps.is_spare(blocked[0].source):
        # The files of one publish belong together, so none of them joins the newer data.
        remaining = [step._replace(target=aside(step.target, "recovered"), old=None) for step in remaining]
        detail = "it has changed since; the interrupted version is " + ", ".join(step.target for step in remaining)
    elif blocked:
        remaining = [step for step in remaining if step not in blocked]
        detail = ", ".join(f"{step.source} or {step.target}" for step in blocked) + " changed after the interruption"
    if not dry_run:
        steps.carry_out([step._replace(old=versions.version_of(step.target)) for step in remaining])
    return Outcome(KEPT_BOTH if blocked else FINISHED, record.locks[-1], detail)


def _may_repeat(step: Step) -> bool:
    """Whether the source is unchanged and the target holds nothing but the old version or part of the new."""
    source, target = str(step.source), versions.version_of(step.target)
    if step.kind != FILE:
        with ignoring():
            return not target or versions.matches(step.target, step.old) or _same_link(source, step.target)
        return False
    if not versions.matches(source, step.new):
        return False
    return (
        not target or versions.matches(step.target, step.old) or versions.same_bytes(source, step.target, target.size)
    )


def _same_link(first: str, second: str) -> bool:
    return system.readlink(first) == system.readlink(second)


def _roll_back(record: Record, dry_run: bool) -> Outcome:
    """The rest of a half-written file is not on the mount. It loses its name, so that nothing takes it for whole."""
    details = []
    for step in record.steps:
        now = versions.version_of(step.target)
        if not now or not step.new or now.size >= step.new.size:
            continue
        if now.size == 0:
            details.append(f"removed the empty {step.target}")
            if not dry_run:
                deleting.delete(step.target)
        elif _is_half_written(step, now):
            partial = aside(step.target, "partial")
            details.append(f"the half-written {step.target} is now {partial}")
            if not dry_run:
                steps.carry_out([Step(FILE, step.target, partial, now)])
    if not details:
        return Outcome(FINISHED, record.locks[-1], "nothing was half written")
    return Outcome(ROLLED_BACK, record.locks[-1], "; ".join(details))


def _is_half_written(step: Step, now: versions.Version) -> bool:
    if step.new is None or versions.matches(step.target, step.old) or now.size < records.HEAD_BYTES:
        return False
    return versions.checksum(step.target, records.HEAD_BYTES) == step.new.checksum

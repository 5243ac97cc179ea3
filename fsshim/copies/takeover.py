"""Giving a copy to a file that this process already has open on the mount."""

from __future__ import annotations

import errno
import os

from ..base import report, runtime
from ..base.errors import attempt, ignoring
from ..files import reservations, streams
from ..filesystem import deleting, descriptors, headroom, late_names, mounts, probe
from ..publish import recovery, uploads
from . import attaching, diverting, writing
from .ledger import APPEND, STREAM

# How long another process waits for a log, and how long a reservation outlasts a close that went unseen.
_ANSWER_SECONDS, _SWEEP_SECONDS = 0.1, 2.0


def take_over(path: str, access: str = STREAM, expendable: bool = False) -> None:
    """Move this process's descriptors that write `path`, or files below it, onto copies."""
    with headroom.if_short():
        for target, writers in descriptors.own_users(path).items():
            _take_over_file(target, writers, access, expendable)


def _take_over_file(target: str, writers: list[int], access: str, expendable: bool) -> None:
    how = APPEND if all(map(descriptors.appends, writers)) and access == STREAM else access
    with reservations.handed_over(target), attaching.attach(target, os.O_WRONLY, how) as (copy, ledger):
        is_own_copy = not descriptors.own_on_file(target)
        diverting.latecomers(copy, ledger)
        if descriptors.own_on_file(target):
            reason = "another process has moved it to a local copy, which this descriptor cannot follow"
            raise report.error(errno.ESTALE, reason, target)
        if expendable and is_own_copy and not ledger.was_published:
            ledger.give_up_old_contents()
            copy.save(ledger)


def try_to_take_over(target: str) -> None:
    """Move a file to a copy, unless that would fail a call which works without fsshim."""
    if uploads.can_overwrite(target):
        with ignoring(errno.EBUSY, errno.ENOSPC, errno.EMFILE):
            take_over(target)


def before_losing_name(target: str) -> None:
    """A stream cannot move to a copy once its file has no name, so it moves now if it could ever need one."""
    if streams.of(target) and probe.missing(target, *probe.LIKE_A_DISK):
        take_over(target)


def from_other_processes(target: str) -> None:
    """Have a process of this host that streams a log move it to the copy that all share."""
    if reservations.exists(target):
        with reservations.handed_over(target):
            pass


def offer(target: str) -> None:
    """Keep the reservation of a stream that has just been opened, and move it to a copy when another process asks."""
    reservations.keep(target)
    _answering.start()
    _sweeping.start()


def _answer() -> None:
    for target in reservations.asked_for():
        try:
            attempt(take_over, target)
        finally:
            reservations.release(target)


def _sweep() -> None:
    for target in reservations.own():
        if not streams.of(target) and not descriptors.own_on_file(target):
            reservations.release(target)


def take_over_readers(path: str, always: bool = False) -> None:
    """Likewise those that only read, where a file has to be closed before it can be deleted."""
    readers = descriptors.own_files_being_read(path)
    for target in readers if readers and (always or deleting.needs_closing(path)) else ():
        # If there is no room or no right, the delete fails and says why.
        with ignoring(), attaching.attach(target, os.O_WRONLY, STREAM) as (copy, ledger):
            diverting.readers(copy, ledger)
            writing.register_with_keeper(copy, ledger)


def finish_uploads(path: str) -> None:
    """Take over where a file exists only once it is closed. Until then it can be neither read nor moved."""
    if reservations.exists(path) and (probe.missing(path, "read-while-writing") or probe.missing(path, "rename")):
        from_other_processes(path)
    if not probe.known(path, "read-while-writing") and descriptors.own_users(path):
        if probe.missing(path, "read-while-writing"):
            with ignoring(errno.EBUSY):  # a child writes it too, so the mount has its say
                take_over(path)


def bring_mount_up_to_date(path: str) -> None:
    """For code that reads `path`, or files below it, from the mount by means that no patch sees."""
    late_names.await_own(path)
    is_folder = mounts.is_folder(path)
    recovery.settle(path, inside=is_folder)
    finish_uploads(path)
    with attaching.all_of(path, below=is_folder) as copies:
        attaching.publish_all(copies)


_answering = runtime.Timer(_ANSWER_SECONDS, _answer, reservations.own)
_sweeping = runtime.Timer(_SWEEP_SECONDS, _sweep, reservations.own)

"""Giving a copy to a file that this process already has open on the mount."""

from __future__ import annotations

import errno
import os

from ..base import report
from ..base.errors import ignoring
from ..filesystem import deleting, descriptors, late_names, mounts, probe
from ..publish import recovery
from . import attaching, diverting, writing
from .entries import APPEND, STREAM


def take_over(path: str, access: str = STREAM, expendable: bool = False) -> None:
    """Move this process's descriptors that write `path`, or files below it, onto copies."""
    for target, writers in descriptors.own_users(path).items():
        appends = all(map(descriptors.appends, writers))
        with attaching.attach(target, os.O_WRONLY, APPEND if appends and access == STREAM else access) as (
            copy,
            ledger,
        ):
            if appends:
                diverting.appenders(copy, ledger)
            if descriptors.own_on_file(target):
                reason = "another process has moved it to a local copy, which this descriptor cannot follow"
                raise report.error(errno.ESTALE, reason, target)
            if expendable and not ledger.publish_seconds:
                ledger.expendable = True
                copy.save(ledger)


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

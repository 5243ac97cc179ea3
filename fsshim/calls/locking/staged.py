"""All that a lock has to do with local copies: each holder finds what the last one wrote."""

from __future__ import annotations

import errno

from ...copies import attaching, entries, writeback, writing
from ...copies.copy import Copy as Copy
from ...filesystem import mounts
from .. import opening


def copy_behind(descriptor: int) -> Copy | None:
    return opening.copy_behind(descriptor)


def target_of(descriptor: int) -> str | None:
    found = attaching.target_of(mounts.descriptor_path(descriptor))
    return found[1] if found else None


def is_in_scratch(path: str) -> bool:
    return bool(entries.folder_holding(path))


def catch_up(descriptor: int, path: str) -> None:
    opening.catch_up(descriptor, path)


def publish(copy: Copy | None, for_other_hosts: bool) -> None:
    """On this host the next holder shares the copies, so rows can wait."""
    if copy:
        writeback.sync(copy, rows_too=for_other_hosts)
    if for_other_hosts:
        writeback.publish_for_others()  # a lock often guards other files than its own


def keep_failure(path: str, error: OSError) -> None:
    """With no caller to tell, it waits for the next use of the file, or the exit."""
    if error.errno != errno.EDEADLK:  # else a finalizer closed it in the middle of its publish
        writing.fail(path, error)

"""Links on mounts that have none: a copy if the user asked for that, and otherwise a hint."""

from __future__ import annotations

import errno
import os
import stat
from typing import Callable

from ..base import report, settings, system
from ..base.pathnames import dirname, is_within, join
from ..copies import entries, takeover
from ..files import streams
from ..filesystem import hidden, late_names, mounts, probe, versions
from ..publish import recovery, transfer
from ..publish import uploads as publishing

TREE_LIMIT = 1 << 30


def link(capability: str, source: str, name: str, native: Callable[[], None]) -> None:
    """Make a "hard-link" or "symlink" called `name`, a real path, to `source`."""
    if capability == "hard-link" and (entries.folders_for(source) or streams.of(source)):
        takeover.bring_mount_up_to_date(source)
    try:
        probe.refuse_if_assumed_missing(name, capability)
        return late_names.retrying(native, name, *[source] * (capability == "hard-link"))
    except OSError as error:
        exact = mounts.place(name).exact(follow=False) if error.errno in probe.UNSUPPORTED else None
        if not exact or not probe.missing(exact, capability):
            raise
        name, source = exact, join(dirname(exact), source)
        if versions.version_of(name):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), name) from None
        mount = mounts.label(name)
        lack = report.lacking([capability])
        obstacle = obstacle_to_copying(capability, source, name)
        if obstacle:
            report.explained(error, f"{mount} {lack}; {obstacle}")
            raise
    report.fallback(mount, capability, f"{lack}; making copies, which do not follow later changes")
    source = mounts.real_path(source)
    takeover.bring_mount_up_to_date(source)
    with recovery.publish_lock(name):
        if versions.version_of(name):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), name)
        _copy(source, name)


def obstacle_to_copying(capability: str, source: str, name: str) -> str | None:
    if settings.current().links != "copy":
        return "set FSSHIM_LINKS=copy to get a copy in place of each link"
    if not system.access(source, os.F_OK):
        return f"no copy can stand in, because {source} does not exist"
    if stat.S_ISDIR(system.stat(source).st_mode):
        if capability == "hard-link" or is_within(name, mounts.real_path(source)):
            return f"no copy can stand in for this link to the folder {source}"
        size = 0
        for _, found in hidden.visible_below(source):
            size += found.st_size
            if size > TREE_LIMIT:
                return f"{source} holds more than {TREE_LIMIT >> 30} GiB, too much to copy in place of a link"
    return None


def _copy(source: str, name: str) -> None:
    uploads = []
    for path, found in hidden.visible_below(source):
        destination = name + path[len(source) :]
        if stat.S_ISDIR(found.st_mode):
            system.mkdir(destination)
        else:
            uploads.append(publishing.Upload([transfer.whole(path)], destination, stat.S_IMODE(found.st_mode)))
    if uploads:
        publishing.publish(uploads, locked_as=name)

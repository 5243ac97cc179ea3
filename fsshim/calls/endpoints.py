"""Sockets and named pipes on a mount that refuses them. Each call here follows one that has failed.

The real one is made in scratch. The mount gets a link to it or, failing that, an empty file that holds the name.
"""

from __future__ import annotations

import errno
import os
from typing import Any, Callable

from ..base import report, system
from ..base.errors import attempt, is_failed_call
from ..base.pathnames import basename, join, split
from ..filesystem import host, mounts, probe, scratch

_FOLDER = "endpoints"

# In scratch -> on the mount, for those that this process made.
_made: dict[str, str] = {}


def bind(target: str, refusal: OSError, native: Callable[[str], object]) -> str | None:
    """Return the address that the socket has to the kernel, or None if the refusal stands."""
    local = _name_stand_in(target, "socket", refusal)
    if not local:
        return None
    try:
        return _through_short_address(local, lambda address: native(address) or address)
    except OSError:
        attempt(system.unlink, target)
        raise


def connect(target: str, native: Callable[[str], Any]) -> bool:
    """Whether the name stands for a socket in scratch. A link needs no help."""
    for root in scratch.existing_roots():
        local = join(root, _FOLDER, host.digest(target))
        if system.access(local, os.F_OK):
            _through_short_address(local, native)
            return True
    return False


def make_fifo(target: str, refusal: OSError, mode: int) -> bool:
    local = _name_stand_in(target, "fifo", refusal)
    if local:
        system.mkfifo(local, mode)
    return bool(local)


def _name_stand_in(target: str, capability: str, refusal: OSError) -> str | None:
    """Take the name on the mount, and return the free name in scratch that it stands for."""
    leaf = host.digest(target)
    if refusal.errno in (errno.EADDRINUSE, errno.EEXIST):
        # Our link, after its host was restarted: a job that clears a stale socket away does not see it.
        if basename(attempt(system.readlink, target) or "") != leaf or system.access(target, os.F_OK):
            return None
        system.unlink(target)
    elif refusal.errno not in (*probe.UNSUPPORTED, errno.EACCES) or not probe.missing(target, capability):
        return None
    local = join(scratch.folder(_FOLDER), leaf)
    try:
        system.symlink(local, target)
    except OSError as error:
        if not is_failed_call(error):
            raise
        if capability == "fifo":
            raise report.explained(refusal, "this mount has no named pipes and no links; use a local folder") from None
        system.close(system.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    _made[local] = target
    attempt(system.unlink, local)
    remark = f"{report.lacking([capability])}; using a local disk"
    report.fallback(mounts.label(target), capability, remark)
    return local


def _through_short_address(local: str, use: Callable[[str], Any]) -> Any:
    """An address has room for about a hundred bytes."""
    if len(os.fsencode(local)) < 100:
        return use(local)
    folder, leaf = split(local)
    descriptor = system.open(folder, os.O_RDONLY)
    try:
        return use(f"/proc/self/fd/{descriptor}/{leaf}")
    finally:
        system.close(descriptor)


def remove_nameless() -> None:
    """One that still has its name may be served by a child that lives on."""
    for local, target in list(_made.items()):
        if not attempt(system.lstat, target):
            attempt(system.unlink, local)

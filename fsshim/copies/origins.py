"""Whether a copy's path still leads to the store, and to the file, that the copy came from."""

from __future__ import annotations

import errno
import stat

from ..base import report, system
from ..base.errors import attempt
from ..base.pathnames import dirname, join
from ..filesystem import hidden, host, mounts, probe, stores, versions
from .ledger import Ledger

# A name that was just made or replaced may take this long to show.
_APPEARING_SECONDS = 1.0
_TWO_SECONDS_NS = 2 * 10**9


def describe(target: str) -> list[str | None]:
    """The store behind `target`, and this mounting of it. Either may be unknown."""
    mount = mounts.mount_of(target)
    # Two mounts in a row can have one line in the table, but not one entry in sysfs.
    entry = attempt(system.lstat, f"/sys/class/bdi/{mount.device}")
    return [stores.identity(mount), entry and f"{host.boot()} {entry.st_ino}"]


def is_same_store(target: str, origin: list[str | None] | None) -> bool | None:
    """None if only what the store holds can tell: every Mountpoint has the same line in the mount table."""
    if not origin or not mounts.mount_of(target).type.startswith("fuse"):
        return True
    (store, mounting), (store_then, mounting_then) = describe(target), origin
    if mounting and mounting == mounting_then:
        return True
    return store == store_then if store and store_then else None


def has_own_folder(target: str) -> bool:
    """All that speaks for a store that cannot be expected to hold the file."""
    return dirname(target) != mounts.mount_of(target).point and mounts.is_folder(dirname(target))


def another_store(ledger: Ledger) -> OSError:
    reason = f"{ledger.mount[0]} has been mounted again, and does not show that it is the same store"
    return report.error(errno.ENODEV, reason, ledger.target)


def is_gone(ledger: Ledger) -> bool:
    """Whether somebody who does not share the copy has deleted or renamed its file."""
    target = str(ledger.target)

    def is_there() -> bool:
        mounts.refresh(target)
        return versions.version_of(target) is not None

    return (
        bool(ledger.base) and not ledger.was_interrupted and not system.wait_until(is_there, _APPEARING_SECONDS, 0.25)
    )


def new_name(ledger: Ledger) -> str | None:
    """Of a file that is gone, if it was renamed within its folder, as a log is when it is rotated."""
    folder, base = dirname(str(ledger.target)), ledger.base
    if not base or not base.size or not base.mtime_ns or probe.known(str(ledger.target), "rename") is False:
        return None
    found = []
    for path in (join(folder, name) for name in hidden.names_in(folder) if not hidden.is_hidden(name)):
        now = attempt(system.lstat, path)
        if now and stat.S_ISREG(now.st_mode) and abs(now.st_mtime_ns - base.mtime_ns) < _TWO_SECONDS_NS:
            found += [path] * versions.matches(path, base, thorough=True)
    return found[0] if len(found) == 1 else None

"""Files that were deleted while open, on mounts where they keep a name until they are closed.

NFS and libfuse choose that name themselves. For SMB, and for a folder that holds such files, it is chosen here.
"""

from __future__ import annotations

import errno
import re

from ..base import report, runtime, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, is_within, join
from . import descriptors, host, kinds, mounts, probe, scratch

PREFIX = mounts.HIDDEN_PREFIX + "-gone-"
BUSY = (errno.EACCES, errno.EBUSY, errno.ETXTBSY)
_NAME = re.compile(rf"(\.nfs|\.fuse_hidden|{re.escape(PREFIX)})[0-9a-f]{{8,}}")
# In scratch: a link to each thing that is still to be cleared. Earlier releases use this name too.
_NOTES = "lingering-v1"
_SWEEP_SECONDS = 1.0


class _OpenElsewhere:
    """What the other processes in view have open on a mount. Calls that follow at once share one search."""

    def __init__(self, point: str) -> None:
        started, this_process = system.now(), attempt(system.readlink, "/proc/self")
        self.point, self.children = point, runtime.process.children_started
        self.names = {name for process, _, name, _ in descriptors.users(point) if process != this_process}
        self.used_at = system.now()
        self.seconds = self.used_at - started
        self.until = self.used_at + runtime.pause_after(self.seconds)

    def serves(self, point: str) -> bool:
        is_recent = system.now() < min(self.until, self.used_at + max(self.seconds, 0.02))
        self.used_at = system.now()
        return is_recent and (point, runtime.process.children_started) == (self.point, self.children)


class _Memory:
    """What this process knows. A forked child starts afresh."""

    def __init__(self) -> None:
        self.set_aside: set[str] = set()
        self.swept_at: dict[str, float] = {}  # by mount point
        self.search: _OpenElsewhere | None = None


_memory = _Memory()


def is_leftover_name(name: str) -> bool:
    return name[:1] == "." and _NAME.fullmatch(name) is not None


def must_step_aside(path: str, capability: str, own_too: bool = True) -> bool:
    """Before a delete or replace, for no request. Afterwards SMB would let the name be neither moved nor used."""
    if mounts.assumptions(path).get(capability, not kinds.has(path, kinds.Quirk.DELETE_PINS_OPEN_FILE)):
        return False
    point, search = mounts.mount_of(path).point, _memory.search
    if not search or not search.serves(point):
        search = _memory.search = _OpenElsewhere(point)
    own = (attempt(mounts.descriptor_path, number) for number in (descriptors.own() if own_too else ()))
    return (path in search.names or path in own) and not mounts.is_folder(path)


def explains(error: OSError, path: str, capability: str) -> bool:
    """Whether a delete or replace may have been refused because the file is open."""
    if error.errno not in BUSY or not attempt(system.lstat, path) or mounts.is_folder(path):
        return False
    return probe.missing(path, capability, "unlink", "rename") == [capability]


def set_aside(path: str, successor: str | None = None) -> None:
    """Free a name at once, and perhaps give it to `successor`. What had it is cleared when that becomes possible."""
    aside = join(dirname(path), PREFIX + host.new_token())
    _note(aside)
    try:
        system.rename(path, aside)
        if successor:
            system.rename(successor, path)
    except BaseException:
        if successor and not attempt(system.lstat, path):
            attempt(system.rename, aside, path)
        if not attempt(system.lstat, aside):
            _forget(aside)
        raise
    follow(path, aside)
    _note(aside)  # another process may have swept before the rename
    report.fallback(mounts.label(path), "open file", "keeps the name of an open file; hiding it until it is closed")
    clear(aside)


def move_up(path: str) -> None:
    """Out of a folder that is to go. SMB does not rename a folder with an open file in it."""
    higher = join(dirname(dirname(path)), basename(path))
    system.rename(path, higher)
    follow(path, higher)
    _forget(path)
    _note(higher)


def follow(source: str, target: str) -> None:
    """`source` was renamed."""
    names = _memory.search.names if _memory.search else set()
    names.update([target + name[len(source) :] for name in list(names) if is_within(name, source)])
    for path in [path for path in list(_memory.set_aside) if is_within(path, source)]:
        _forget(path)
        _note(target + path[len(source) :])


def clear(path: str, own_too: bool = True) -> bool:
    """Return whether it is gone. Only what has a leftover's name is ever deleted."""
    with ignoring():
        with ignoring(errno.ENOENT):
            if mounts.is_folder(path):
                for name in filter(is_leftover_name, system.listdir(path)):
                    clear(join(path, name), own_too)
                system.rmdir(path)
            elif must_step_aside(path, "unlink-open", own_too):
                return False
            else:
                system.unlink(path)
        _forget(path)
        return True
    return False


def sweep(near: str) -> None:
    """Clear what this user's processes have left on the mount of `near`, which the job is changing anyway."""
    point = mounts.mount_of(near).point
    if _memory.swept_at.get(point, 0.0) + _SWEEP_SECONDS < system.now():
        _memory.swept_at[point] = system.now()
        for path in attempt(lambda: noted(scratch.root())) or ():
            if mounts.mount_of(path).point == point:
                clear(path)


def noted(root: str) -> list[str]:
    paths = (
        attempt(system.readlink, join(root, _NOTES, name)) for name in attempt(system.listdir, join(root, _NOTES)) or ()
    )
    return [path for path in paths if path and is_leftover_name(basename(path))]


def _note(path: str) -> None:
    _memory.set_aside.add(path)
    with ignoring():  # `fsshim recover PATH` needs no note
        system.symlink(path, join(scratch.folder(_NOTES), host.digest(path)))


def _forget(path: str) -> None:
    _memory.set_aside.discard(path)
    with ignoring():
        system.unlink(join(scratch.root(), _NOTES, host.digest(path)))


def clear_own() -> None:
    _memory.search = None
    for path in list(_memory.set_aside):
        clear(path, own_too=False)


def after_fork_in_child() -> None:
    _Memory.__init__(_memory)

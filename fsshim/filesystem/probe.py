"""What a mount can do: assumed, known of its kind, or probed. Every path here is a real one."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Iterable

from ..base import report, settings, system
from ..base.capabilities import CAPABILITIES
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname
from ..base.system import now
from . import answers, asking, headroom, host, kinds, mounts
from .answers import Answer as Answer
from .mounts import Mount
from .quirks import Quirk

# What a library that goes back and forth in its file relies on.
IN_PLACE = ("random-write", "update", "read-back", "truncate")
# What the holder of any file object may rely on.
LIKE_A_DISK = (*IN_PLACE, "append", "write-after-fsync")
RENAMING = ("rename", "replace", "rename-directory")

# Every way in which some mount says "unsupported". Most also mean a real fault, so the probe decides.
UNSUPPORTED = frozenset(
    (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, 524, errno.ENOLCK, errno.EPERM, errno.EINVAL, errno.EBADF)
    + (errno.ESPIPE, errno.EROFS, errno.EIO, errno.EEXIST, errno.EMFILE)
)

_LOCK_FAMILIES = ("flock", "fcntl")
# All else works on a cluster filesystem.
_DOUBTFUL_ON_CLUSTERS = (*_LOCK_FAMILIES, "flock-any-mode", "chown", "copy-xattr", "sendfile")
# Only the kind tells, so there is no check for it.
_NEVER_PROBED = "advisory-locks"
_RELOAD_SECONDS, _DOUBT_SECONDS = 1.0, 60.0
_NOTHING: tuple[float, dict[str, Answer]] = (0.0, {})

# mount -> (until when, all that is settled about it)
_settled: dict[Mount, tuple[float, dict[str, Answer]]] = {}
# (device, folder) -> (since when, until when, what probes in that folder could not settle)
_doubts: dict[tuple[str, str], tuple[float, float, dict[str, Answer]]] = {}


def known(path: str, capability: str) -> bool | None:
    """Whether it works, if that can be told without a probe."""
    if settings.current().assume and capability in (assumed := mounts.assumptions(path)):
        return assumed[capability]
    answer = _settled_about(mounts.mount_of(path)).get(capability)
    return answer.works if answer else None


def known_to_work(path: str, *capabilities: str) -> bool:
    return all(known(path, name) for name in capabilities)


def missing(path: str, *capabilities: str) -> list[str]:
    """Those of `capabilities` that are unsupported. It probes for those that are not known, and for no others."""
    found = _settled_about(mounts.mount_of(path))
    if settings.current().assume or [name for name in capabilities if name not in found]:
        found = ask(path, capabilities)
    return [name for name in capabilities if found[name].works is False]


def refuse_if_assumed_missing(path: str, capability: str) -> None:
    """Fail as a mount without it would, so that FSSHIM_ASSUME leads to the same fallback."""
    if mounts.assumptions(path).get(capability) is False:
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP), path)


def ask(path: str, capabilities: Iterable[str], fresh: bool = False) -> dict[str, Answer]:
    """`fresh` is for a person who asks: it ignores stored answers, and tests what the kind is said to support."""
    mount, names = mounts.mount_of(path), list(dict.fromkeys(capabilities))
    kind = kinds.kind_of(mount)
    found = dict(_described(mount) if fresh else _settled_about(mount))
    is_tested = fresh and Quirk.KEEPS_PROBE_FILES not in kind.quirks
    if Quirk.KEEPS_PROBE_FILES in kind.quirks:
        for name in names if fresh else kind.untested:
            found.setdefault(name, Answer(None, "a probe file might stay for good", "known"))
    retested = [name for name in kind.known if kind.known[name] and name != _NEVER_PROBED] if is_tested else []
    assumed = mounts.assumptions(path)
    unknown = [name for name in names if name not in assumed and (name not in found or name in retested)]
    probed = _probed(path, mount, unknown, fresh) if unknown else {}
    found.update({name: probed[name] for name in unknown if name not in found or probed[name].works is not None})
    found.update({name: Answer(works, None, "assumed") for name, works in assumed.items()})
    return {name: found[name] for name in names}


def scope(path: str, family: str, answer: Answer | None = None) -> str:
    """How far the kernel's flock or fcntl locks reach."""
    answer = answer or ask(path, [family])[family]
    mount = mounts.mount_of(path)
    if answer.works is False:
        return kinds.FAILS
    reach: str = getattr(kinds.kind_of(mount), family)
    # Other filesystems record a lock even if they also send it to a server.
    if reach == kinds.UNKNOWN and mount.type.startswith("fuse") and answer.kept_by_kernel:
        return kinds.HOST
    return kinds.UNKNOWN if reach == kinds.FAILS else reach


def grants_shared_locks(path: str, family: str) -> bool:
    """For a reader, who writes nothing: it is tried on the file itself, once for all of this user's processes."""
    name, mount = f"shared {family}", mounts.mount_of(path)
    works = known(path, family)
    works = known(path, name) if works is None else works
    found = attempt(system.stat, path) if works is None else None
    if found and stat.S_ISREG(found.st_mode):
        with ignoring(), _turn_to_probe(mount):
            answer = answers.load(mount).get(name) or asking.ask(path, [family])[family]
            works = answer.works
            if works is not None:
                answers.add(mount, {name: answer} if works else {name: answer, family: answer})
    return works is not False


def _turn_to_probe(mount: Mount) -> contextlib.AbstractContextManager[object]:
    return host.exclusive(f"the probe of {answers.identify(mount)[0]} by {system.geteuid()}")


def _settled_about(mount: Mount) -> dict[str, Answer]:
    until, found = _settled.get(mount, _NOTHING)
    return found if until > now() else _reload(mount)


def _reload(mount: Mount) -> dict[str, Answer]:
    """What a probe saw outranks what is said of the kind."""
    found = _described(mount) if mount.local else {**_described(mount), **answers.load(mount)}
    if len(_settled) > 64:  # each reading of the mount table makes new objects
        _settled.clear()
    _settled[mount] = (now() + _RELOAD_SECONDS, found)
    return found


def _described(mount: Mount) -> dict[str, Answer]:
    kind = kinds.kind_of(mount)
    facts = {_NEVER_PROBED: True, **kind.known}
    if mount.local or mount.type in mounts.CLUSTER_TYPES:
        facts = {**{name: True for name in CAPABILITIES if mount.local or name not in _DOUBTFUL_ON_CLUSTERS}, **facts}
    facts.update({family: False for family in _LOCK_FAMILIES if getattr(kind, family) == kinds.FAILS})
    return {name: Answer(works, None, "known") for name, works in facts.items()}


def _probed(path: str, mount: Mount, names: list[str], fresh: bool) -> dict[str, Answer]:
    place = (mount.device, dirname(path))
    since, until, doubts = _doubts.get(place, (now(), 0.0, {}))
    doubts = doubts if until > now() and not fresh else {}
    if all(name in doubts for name in names):
        return doubts
    with headroom.if_short(), contextlib.ExitStack() as turn:
        # Ranks that start together wait here for the first one's answers. Without a turn, each asks for itself.
        with ignoring():
            turn.enter_context(_turn_to_probe(mount))
        earlier = {} if fresh else {**doubts, **_reload(mount)}
        wanted = [name for name in names if name not in earlier]
        found = _run(path, mount, wanted) if fresh else _run_sparingly(path, mount, wanted)
        sure = {name: a for name, a in found.items() if a.works is not None and not a.shared_only}
        if sure:
            answers.add(mount, sure)
            _settled.clear()
    if len(sure) < len(found):
        if len(_doubts) > 4096:
            _doubts.clear()
        # A bad moment is soon over, and a folder that cannot be written stays so.
        until = now() + min(max(now() - since, _RELOAD_SECONDS), _DOUBT_SECONDS)
        _doubts[place] = (since, until, {**doubts, **{n: found[n] for n in found if n not in sure}})
    return {**found, **earlier}


def _run_sparingly(path: str, mount: Mount, names: list[str]) -> dict[str, Answer]:
    settled = _settled_about(mount)
    groups = [group for group in kinds.kind_of(mount).missing_together if set(names) & set(group)]
    leaders = {name: group[0] for group in groups for name in group}
    first = [name for name in dict.fromkeys(leaders.get(name, name) for name in names) if name not in settled]
    found = _run(path, mount, first) if first else {}
    for name, leader in leaders.items():
        if not (answer := found.get(leader) or settled[leader]).works and name not in settled:
            found[name] = answer
    rest = [name for name in names if name not in found]
    return {**found, **_run(path, mount, rest)} if rest else found


def _run(path: str, mount: Mount, names: list[str]) -> dict[str, Answer]:
    status = attempt(system.stat, path)
    mode = status.st_mode if status else 0
    folder = path if stat.S_ISDIR(mode) and (path == mount.point or system.access(path, os.W_OK)) else dirname(path)
    # The job's empty folder would go with the probe's last file. The top one never does.
    places = [mount.point, folder] if Quirk.FOLDERS_VANISH in kinds.kind_of(mount).quirks else [folder]
    found = dict.fromkeys(names, Answer(None, "the folder cannot be written"))
    for place in dict.fromkeys(places):
        if all(found[name].works is None for name in names) and not mount.read_only and system.access(place, os.W_OK):
            found.update(asking.ask(place, names))
    locks = [name for name in names if name in _LOCK_FAMILIES and found[name].works is None]
    if locks and stat.S_ISREG(mode):
        for name, answer in asking.ask(path, locks).items():
            found[name] = Answer(True, "shared lock only", shared_only=True) if answer.works else answer
    report.debug(f"probed {folder}: " + ", ".join(f"{name}={answer.works}" for name, answer in found.items()))
    return found

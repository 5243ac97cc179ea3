"""Everything about one path's mount, as `fsshim.probe` returns it."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, Any

from ..base import report, settings
from ..base.capabilities import CAPABILITIES

if TYPE_CHECKING:
    from ..filesystem.answers import Answer
    from ..filesystem.mounts import Mount

FORMAT = 1


def survey(path: settings.AnyPath) -> dict[str, Any]:
    if os.name != "posix":
        raise report.error(errno.ENOSYS, "there is nothing to probe on this platform")
    from ..filesystem import kinds, mounts, probe

    real = mounts.real_path(os.path.expanduser(os.fsdecode(path)))
    os.stat(real)
    mount = mounts.mount_of(real)
    if not mount.served and not mount.is_disk:
        raise report.error(errno.EPERM, "FSSHIM_MOUNTS or FSSHIM_SKIP_MOUNTS leaves this mount alone", path)
    kind = kinds.kind_of(mount)
    answers = probe.ask(real, list(CAPABILITIES), fresh=True)
    advice_fits = not kind.advice_cures or any(answers[name].works is False for name in kind.advice_cures)
    return {
        "version": FORMAT,
        "path": real,
        "mount": describe(mount, kind.name),
        "capabilities": {
            name: {"supported": answer.works, "source": answer.source, "detail": answer.remark}
            for name, answer in answers.items()
        },
        "locks": {family: _locks(real, family, answers) for family in ("flock", "fcntl")},
        "advice": kind.advice if advice_fits else None,
    }


def describe(mount: Mount, kind: str) -> dict[str, Any]:
    return {
        "point": mount.point,
        "type": mount.type,
        "source": settings.without_password(mount.source),
        "kind": kind,
        "local": mount.is_disk,
        "read_only": mount.read_only,
        "served": mount.served or mount.is_disk,
    }


def _locks(path: str, family: str, answers: dict[str, Answer]) -> dict[str, Any]:
    """How far the kernel's lock reaches, what fsshim uses, and whether that is known to hold between hosts."""
    from ..filesystem import kinds, mounts, probe
    from ..locks import choice

    mount = mounts.mount_of(path)
    scope = probe.scope(path, family, answers[family])

    def missing(*names: str) -> list[str]:
        return [name for name in names if answers[name].works is False]

    try:
        plan = choice.choose(path, family, scope, missing)
    except OSError as error:
        return {"scope": scope, "strategy": "refused", "across_hosts": False, "advice": error.strerror}
    strategy = plan.backend or ("kernel" if plan.kernel else "local" if plan.own else "off")
    is_sound = plan.backend == choice.REDIS or (plan.backend and choice.has_sound_protocol(mount, missing, path))
    across_hosts = bool(is_sound or (strategy == "kernel" and scope == kinds.CLUSTER))
    advice = None if across_hosts or mount.local else choice.USE_REDIS
    return {"scope": scope, "strategy": strategy, "across_hosts": across_hosts, "advice": advice}

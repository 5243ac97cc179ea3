"""Will a job work here? The findings behind `fsshim doctor`."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import sys
from typing import Any

from .. import activation, locks
from ..activation import native_code
from ..activation.libraries import PATCHED, Library
from ..base import report, settings
from ..filesystem import mount_table, supervision
from ..filesystem.mounts import label
from ..native import availability
from . import site_check, surroundings, survey
from .hazards import HAZARDS

FORMAT = 1

# variable -> its default
_CACHES = {
    "HF_HOME": "~/.cache/huggingface",
    "TORCH_HOME": "~/.cache/torch",
    "KERAS_HOME": "~/.keras",
    "FVCORE_CACHE": "~/.torch/iopath_cache",
    "XDG_CACHE_HOME": "~/.cache",
}


def diagnose(paths: list[str], strict: bool = False) -> dict[str, Any]:
    """With `strict`, a mount on which native code would not be served counts as a problem."""
    status = activation.status()
    why_off = None if status["active"] else site_check.why_off()
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for path in paths or _usual_paths():
        mount = _left_alone(path) or _examine(survey.survey(_nearest_existing(path)), status, why_off)
        found.setdefault((mount["point"], str(mount["lacks"])), mount)["paths"].append(path)
    examined, local = list(found.values()), surroundings.examine_scratch()
    problems = [problem for mount in examined for problem in mount.pop("problems")]
    warnings = [warning for mount in examined for warning in mount.pop("warnings")]
    if any(mount["lacks"] for mount in examined):
        problems += [local["problem"]] if local["problem"] else []
        problems += [] if _has_wrapt() else ["wrapt is not installed, so no library can be patched"]
    unserved = [why for mount in examined for why in _unserved(mount)]
    (problems if strict else warnings).extend(unserved)
    warnings += [surroundings.warning_about_pending(local["pending"])] if local["pending"] else []
    obstacle = None if supervision.is_supervised() else availability.obstacle()
    cures = [mount["native_command"] for mount in examined if mount["native_command"]]
    return {
        "version": FORMAT,
        "fsshim": settings.VERSION,
        "python": sys.executable,
        "active": status["active"],
        "reporting": status["reporting"],
        "activated_by": status["activated_by"],
        "why_off": why_off,
        "settings": status["settings"],
        "libraries": _libraries(),
        "scratch": local,
        "native": {"available": obstacle is None, "obstacle": obstacle, "recommended": not obstacle and bool(cures)},
        "mounts": examined,
        "problems": problems,
        "warnings": warnings + surroundings.warnings_about_settings(),
        "ok": not problems,
    }


def _left_alone(path: str) -> dict[str, Any] | None:
    """The findings for a mount that the settings leave alone, made without a request to it."""
    table = mount_table.current()
    mount = table.holder(table.resolve(os.path.abspath(os.path.expanduser(path)), on_disks_only=True))
    if mount.served:  # a link on it may lead to one that is not
        mount = table.holder(_nearest_existing(path))
    if mount.served or mount.is_disk:
        return None
    lists = "paths lacks untested would_break not_fixed native_lacks will_fail advice problems".split()
    return {
        **survey.describe(mount, mount.type),
        **{name: [] for name in lists},
        **dict.fromkeys(("native_command", "can_execute", "watchers_hear_other_hosts")),
        "locks": {},
        "warnings": [f"the settings leave {mount.point} alone, so it is neither served nor tested"],
    }


def _unserved(mount: dict[str, Any]) -> list[str]:
    whose = "a program that makes links" if supervision.is_supervised() else "native code or a child program"
    why = f"{whose} is not served on {mount['point']}, and fails if it needs what the mount lacks"
    return [why] * bool(mount["native_lacks"]) + [writer["why"] for writer in mount["will_fail"]]


def _examine(found: dict[str, Any], status: dict[str, Any], why_off: str | None) -> dict[str, Any]:
    point = label(found["path"])
    lacks = [name for name, answer in found["capabilities"].items() if answer["supported"] is False]
    hazards = [hazard for hazard in HAZARDS if set(hazard.capabilities) & set(lacks)]
    serious = [hazard for hazard in hazards if hazard.is_serious]
    problems = []
    if serious and not status["active"]:
        problems.append(f"{point} needs fsshim, which is off: {why_off or 'set FSSHIM=1'}")
    elif serious and status["reporting"]:
        problems.append(f"{point} needs fsshim, which only reports: set FSSHIM=1")
    for hazard in serious:
        if hazard.patch is None:
            problems.append(f"{point} {report.lacking(list(hazard.capabilities))}, which fsshim cannot make up for")
        elif hazard.patch in settings.current().disable:
            problems.append(_left_out(point, hazard.patch))
    for library in PATCHED:
        if library.name in settings.current().disable and set(library.needs.split()) & set(lacks):
            problems += [_left_out(point, library.name)] if _is_installed(library) else []
    not_fixed = [hazard.not_fixed for hazard in hazards if hazard.not_fixed]
    if "fifo" in lacks and "symlink" in lacks:
        not_fixed.append("named pipes")
    unlink = found["capabilities"]["unlink"]
    if not os.access(found["path"], os.X_OK if os.path.isdir(found["path"]) else os.R_OK):
        problems.append(f"{found['path']} is closed to this user")
    elif not os.access(found["path"], os.W_OK):
        not_fixed.append("this user can only read here")
    elif unlink["supported"] is None and unlink["source"] == "probed":
        problems.append(f"{found['path']} could not be tested: {unlink['detail']}")
    if not found["mount"]["local"]:
        problems += _lock_problems(found)
        if not all(lock["across_hosts"] for lock in found["locks"].values()):
            not_fixed.append("locks are not known to reach other hosts")
    advice = [found["advice"], *(lock["advice"] for lock in found["locks"].values())]
    native_lacks = [name for name in _beyond_supervisor(lacks) if name in native_code.NEEDS]
    can_execute = surroundings.can_execute(found["path"], found["capabilities"])
    scripts = f"scripts on {point} cannot be executed (status 126): keep virtual environments and programs elsewhere"
    return {
        **found["mount"],
        "paths": [],
        "lacks": lacks,
        "untested": [name for name, answer in found["capabilities"].items() if answer["supported"] is None],
        "locks": found["locks"],
        "would_break": [{"what": hazard.breaks, "fsshim": hazard.remedy} for hazard in hazards],
        "not_fixed": not_fixed,
        "will_fail": _failing_writers(point, lacks),
        "advice": [text for text in dict.fromkeys(advice) if text],
        "native_lacks": native_lacks,
        "native_command": native_code.command(native_lacks) if native_lacks else None,
        "can_execute": can_execute,
        "watchers_hear_other_hosts": None if found["mount"]["local"] else False,
        "problems": problems,
        "warnings": [scripts] * (can_execute is False),
    }


def _beyond_supervisor(lacks: list[str]) -> list[str]:
    """What native code must do without, as this process was started."""
    unserved = ["unlink", *native_code.LINKS * (settings.current().links != "copy")]
    return [name for name in lacks if name in unserved] if supervision.is_supervised() else lacks


def _failing_writers(point: str, lacks: list[str]) -> list[dict[str, Any]]:
    """The installed libraries that write from native code with no patch, and need something that the mount lacks."""
    failing = []
    for library in native_code.UNPATCHED:
        missing = [name for name in library.needs.split() if name in _beyond_supervisor(lacks)]
        if missing and library.distributions and _is_installed(library):
            failing.append(
                {
                    "name": library.name,
                    "lacks": missing,
                    "why": f"{library.name} will fail on {point}, which {report.lacking(missing)}",
                    "cure": None if "unlink" in missing else native_code.command(missing),
                }
            )
    return failing


def _left_out(point: str, patch: str) -> str:
    return f"{point} needs the {patch} patch, which FSSHIM_DISABLE leaves out"


def _is_installed(library: Library) -> bool:
    return not library.distributions or any(map(_version_of, library.distributions.split()))


def _lock_problems(found: dict[str, Any]) -> list[str]:
    flock = found["locks"]["flock"]
    if flock["strategy"] == "refused":
        return [flock["advice"]]
    if flock["strategy"] == "redis":
        lock = locks.Lock(os.path.join(found["path"], "doctor"), locks.FLOCK)
        try:
            lock.acquire(shared=True, wait=False)
        except OSError as error:
            return [str(error.strerror)]
        lock.release()
    return []


def _has_wrapt() -> bool:
    try:
        return bool(importlib.import_module("fsshim.base.wrapping"))
    except ImportError:
        return False


def _libraries() -> list[dict[str, Any]]:
    """From their metadata: importing TensorFlow would take longer than all the rest."""
    disabled = settings.current().disable
    return [
        {"name": name, "version": version, "patched": library in PATCHED and library.name not in disabled}
        for library in (*PATCHED, *native_code.UNPATCHED)
        for name in library.distributions.split()
        if (version := _version_of(name))
    ]


def _version_of(distribution: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return None


def _usual_paths() -> list[str]:
    caches = [os.environ.get(variable) or default for variable, default in _CACHES.items()]
    return [
        ".",
        "~",
        *(path for path in caches if not path.startswith("~") or os.path.exists(os.path.expanduser(path))),
    ]


def _nearest_existing(path: str) -> str:
    """A job's output folder is often yet to be made."""
    path = os.path.realpath(os.path.expanduser(path))
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path

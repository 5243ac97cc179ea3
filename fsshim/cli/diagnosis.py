"""Will a job work here? The findings behind `fsshim doctor`."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import sys
from typing import Any, NamedTuple

from .. import activation, locks
from ..activation.libraries import PATCHED, UNPATCHED, Library
from ..base import report, settings
from ..filesystem import probe, scratch, supervision
from ..filesystem.mounts import label
from ..native import availability
from ..publish import recovery
from ..sessions import orphans
from . import survey

FORMAT = 1

# variable -> its default
_CACHES = {
    "HF_HOME": "~/.cache/huggingface",
    "TORCH_HOME": "~/.cache/torch",
    "KERAS_HOME": "~/.keras",
    "FVCORE_CACHE": "~/.torch/iopath_cache",
    "XDG_CACHE_HOME": "~/.cache",
}


class Hazard(NamedTuple):
    capabilities: tuple[str, ...]
    breaks: str
    # The patch that deals with it, and how.
    patch: str | None
    remedy: str | None
    not_fixed: str | None = None
    # Whether an ordinary job dies of it. Libraries have their own fallbacks for the rest.
    is_serious: bool = True


_HAZARDS = (
    Hazard(
        ("flock", "fcntl", "flock-any-mode"),
        "file locks (HDF5, SQLite, model caches)",
        "fcntl",
        "takes its own lock",
        "byte ranges, and locks taken by native code with no patch",
    ),
    Hazard(
        (*probe.IN_PLACE, "append", "write-after-fsync"),
        "HDF5, zip archives, SQLite, logs",
        "open",
        "writes a local copy and publishes it",
        "native code with no patch that writes in place",
    ),
    Hazard(
        probe.RENAMING,
        "checkpoints and atomic saves",
        "os",
        "copies and deletes",
        "renames by native code with no patch",
    ),
    Hazard(("chmod", "utime", "xattr", "fsync", "directory-fsync"), "shutil.copy2 and fsync", "os", "skips the call"),
    Hazard(("hard-link", "symlink"), "links such as `latest`", "os", "copies, with FSSHIM_LINKS=copy", None, False),
    Hazard(("mmap",), "mapped reads (numpy.load, safetensors)", "os", "maps the file privately", None, False),
    Hazard(("unlink-open", "replace-open"), "rmtree or replace of open files", "os", "frees the name", None, False),
    Hazard(("fresh-names",), "waiting for a new name", "os", "asks the mount again", None, False),
    Hazard(("chown", "copy-xattr"), "chown and copytree", "os", "skips the call", None, False),
    Hazard(("sendfile",), "shutil.copyfile", "os", "finishes the copy", None, False),
    Hazard(("socket", "fifo"), "multiprocessing, if TMPDIR is here", "os", "uses a local disk", None, False),
    Hazard(("advisory-locks",), "writing to a locked file", "fcntl", "takes its own lock", None, False),
    Hazard(("unlink",), "deleting, and so every rename", None, None, "anything that deletes or renames"),
)


def diagnose(paths: list[str], strict: bool = False) -> dict[str, Any]:
    """With `strict`, an installed writer that will fail counts as a problem."""
    status = activation.status()
    mounts: dict[tuple[str, str], dict[str, Any]] = {}
    for path in paths or _usual_paths():
        found = survey.survey(_nearest_existing(path))
        lacks = [name for name, answer in found["capabilities"].items() if answer["supported"] is False]
        mounts.setdefault((found["mount"]["point"], str(lacks)), _examine(found, lacks, status))["paths"].append(path)
    local = _scratch()
    problems = [problem for mount in mounts.values() for problem in mount.pop("problems")]
    if any(mount["lacks"] for mount in mounts.values()):
        problems += [local["problem"]] if local["problem"] else []
        problems += [] if _version_of("wrapt") else ["wrapt is not installed, so no library can be patched"]
    failing = [writer for mount in mounts.values() for writer in mount["will_fail"]]
    problems += [writer["why"] for writer in failing] if strict else []
    obstacle = None if supervision.is_supervised() else availability.obstacle()
    return {
        "version": FORMAT,
        "fsshim": settings.VERSION,
        "python": sys.executable,
        "active": status["active"],
        "activated_by": status["activated_by"],
        "settings": status["settings"],
        "libraries": _libraries(),
        "scratch": local,
        "native": {
            "available": obstacle is None,
            "obstacle": obstacle,
            "recommended": obstacle is None and any(writer["cure"] for writer in failing),
        },
        "mounts": list(mounts.values()),
        "problems": problems,
        "ok": not problems,
    }


def _examine(found: dict[str, Any], lacks: list[str], status: dict[str, Any]) -> dict[str, Any]:
    point = label(found["path"])
    hazards = [hazard for hazard in _HAZARDS if set(hazard.capabilities) & set(lacks)]
    serious = [hazard for hazard in hazards if hazard.is_serious]
    problems = []
    if serious and not status["active"]:
        problems.append(f"{point} needs fsshim, which is off: set FSSHIM=1")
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
        "problems": problems,
    }


def _failing_writers(point: str, lacks: list[str]) -> list[dict[str, Any]]:
    """The installed libraries that write from native code with no patch, and need something that the mount lacks."""
    copies_links = settings.current().links == "copy"
    if supervision.is_supervised():
        lacks = [name for name in lacks if name == "unlink" or (name == "hard-link" and not copies_links)]
    failing = []
    for library in UNPATCHED:
        missing = [name for name in library.needs.split() if name in lacks]
        if missing and library.distributions and _is_installed(library):
            links = "FSSHIM_LINKS=copy " * ("hard-link" in missing and not copies_links)
            failing.append(
                {
                    "name": library.name,
                    "lacks": missing,
                    "why": f"{library.name} will fail on {point}, which {report.lacking(missing)}",
                    "cure": None if "unlink" in missing else links + report.command("run", "--native"),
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


def _scratch() -> dict[str, Any]:
    try:
        outcomes = orphans.recover(dry_run=True)
        waiting = sum(outcome.result == recovery.FINISHED for outcome in outcomes)
        return {"path": scratch.root(), "free_bytes": scratch.free_bytes(), "unpublished": waiting, "problem": None}
    except OSError as error:
        return {"path": None, "free_bytes": 0, "unpublished": 0, "problem": error.strerror}


def _libraries() -> list[dict[str, Any]]:
    """From their metadata: importing TensorFlow would take longer than all the rest."""
    disabled = settings.current().disable
    return [
        {"name": name, "version": version, "patched": library in PATCHED and library.name not in disabled}
        for library in (*PATCHED, *UNPATCHED)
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

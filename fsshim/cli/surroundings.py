"""What the doctor finds that is not a missing capability: in scratch, in the site's settings, and on a mount."""

from __future__ import annotations

import os
import stat
from typing import Any

from ..base import report, settings, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname, is_within, join
from ..filesystem import host, mount_table, mounts, scratch
from ..publish import recovery
from ..sessions import orphans

_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_JOB_FOLDERS = ("SLURM_TMPDIR", "PBS_JOBFS", "LSF_TMPDIR", "_CONDOR_SCRATCH_DIR")
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")


def examine_scratch() -> dict[str, Any]:
    try:
        outcomes = [outcome for outcome in orphans.recover(dry_run=True) if outcome.result != recovery.IN_PROGRESS]
        path, free = scratch.root(), scratch.free_bytes()
    except OSError as error:
        return {"path": None, "free_bytes": 0, "unpublished": 0, "pending": [], "lost": None, "problem": error.strerror}
    return {
        "path": path,
        "free_bytes": free,
        "unpublished": sum(outcome.result == recovery.FINISHED for outcome in outcomes),
        "pending": [outcome.path for outcome in outcomes],
        "lost": _why_lost(path),
        "problem": None,
    }


def _why_lost(path: str) -> str | None:
    """Why scratch will not outlive the job."""
    mount = mounts.mount_of(path)
    for name in _JOB_FOLDERS:
        if os.environ.get(name) and is_within(path, os.path.realpath(os.environ[name])):
            return f"it is in {name}, which the scheduler deletes"
    # A private /tmp is a bind mount of a folder that is named after the job.
    words = {*(path + mount.root).replace(".", "/").replace("_", "/").replace("-", "/").split("/")}
    words.discard(str(os.geteuid()))
    if any(os.environ.get(name, "").partition(".")[0] in words - {""} for name in _JOB_IDS):
        return "it is in a folder of this job's own, which the scheduler deletes"
    if "kubernetes.io~empty-dir" in mount.root or "systemd-private-" in mount.root:
        return "it is in a private folder that goes with the pod or the service"
    is_container = "KUBERNETES_SERVICE_HOST" in os.environ or any(map(os.path.exists, _CONTAINER_FILES))
    if "overlay" in mount.type or (is_container and mount.point == "/"):
        return "it is in the container's own filesystem"
    if mount.type in ("tmpfs", "ramfs"):
        return "it is in memory, which goes with the container or at a restart"
    return None


def warnings_about_settings() -> list[str]:
    chosen, table = settings.current(), mount_table.current()
    doubtful = [mount for mount in table.mounts.values() if not mount.is_disk]
    warnings = [
        f"FSSHIM_MOUNTS names {folder}, where there are only local disks on this host"
        for folder in chosen.mounts or ()
        if not any(table.is_named(mount, table.resolve(folder, False)) for mount in doubtful)
    ]
    if chosen.log_dir:
        found = attempt(system.stat, chosen.log_dir)
        if not found or not stat.S_ISDIR(found.st_mode) or not system.access(chosen.log_dir, os.W_OK | os.X_OK):
            warnings.append(f"nothing is logged: {chosen.log_dir} is not a folder that this user can write to")
        elif found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX:
            warnings.append(f"users can delete each other's records: give {chosen.log_dir} mode 1733")
    return warnings


def warning_about_pending(paths: list[str]) -> str:
    return (
        f"{len(paths)} file(s) in scratch never reached a mount, such as {paths[0]}: "
        f"`{report.command('pending')}` lists them, and `{report.command('recover')}` publishes them"
    )


def can_execute(path: str, capabilities: dict[str, Any]) -> bool | None:
    """Whether a script that an installer writes there will run. None if that could not be tested."""
    chmod = capabilities["chmod"]
    if "noexec" in mounts.mount_of(path).options:
        return False
    if mounts.mount_of(path).is_disk:
        return True
    if not capabilities["unlink"]["supported"] or (chmod["source"], chmod["supported"]) == ("known", False):
        return False if chmod["supported"] is False else None
    # A mount can ignore chmod, and one that refuses it can give every file the execute bit.
    script = join(path if mounts.is_folder(path) else dirname(path), mounts.PROBE_PREFIX + host.new_token())
    try:
        with ignoring():
            system.close(system.open(script, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))
            attempt(system.chmod, script, 0o755)
            return system.access(script, os.X_OK)
        return None
    finally:
        attempt(system.unlink, script)

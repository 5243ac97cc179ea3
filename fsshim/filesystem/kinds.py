"""What a mount's type, source and options give away. One host cannot measure how far a lock reaches."""

from __future__ import annotations

import glob
import os
import re
from typing import Mapping, NamedTuple

from ..pathnames import basename
from . import mounts
from .mounts import Mount

FAILS = "fails"
HOST = "host"
CLUSTER = "cluster"
UNKNOWN = "unknown"


class Kind(NamedTuple):
    name: str
    flock: str = UNKNOWN
    fcntl: str = UNKNOWN
    # What makes a file-based lock hold between hosts here: "mkdir", "listing", or nothing known.
    protocol: str | None = None
    advice: str | None = None
    # Answers that need no probe.
    known: Mapping[str, bool] = {}
    # It takes the close of any duplicate, such as a child's, for the end of the file.
    any_close_ends_upload: bool = False


_NFS_ADVICE = "mount with vers=4 and without nolock or local_lock, for kernel locks across hosts"
# Each of these leaves locks to the kernel of its own host.
_FUSE_KINDS = {
    "fuse_dfs": Kind("HDFS FUSE", HOST, HOST),
    "gcsfuse": Kind(
        "gcsfuse", HOST, HOST, "mkdir", "use a hierarchical bucket or --rename-dir-limit to rename folders"
    ),
    "blobfuse": Kind("blobfuse", HOST, HOST),
    "blobfuse2": Kind("blobfuse2", HOST, HOST),
    "rclone": Kind(
        "rclone",
        HOST,
        HOST,
        advice="mount with --vfs-cache-mode writes for random writes and appends",
        any_close_ends_upload=True,
    ),
    "s3fs": Kind("s3fs", HOST, HOST),
    "goofys": Kind("goofys", HOST, HOST),
    "alluxio-fuse": Kind("Alluxio", HOST, HOST),
}
# By default it keeps every file that is created, a probe's too, so it is described and not probed.
_MOUNTPOINT = {
    **dict.fromkeys(("flock", "flock-any-mode", "fcntl", "fsync", "directory-fsync"), True),
    **dict.fromkeys(("random-write", "update", "append", "read-back", "read-while-writing", "truncate"), False),
    **dict.fromkeys(("write-after-fsync", "rename", "replace", "rename-directory", "hard-link"), False),
    **dict.fromkeys(("symlink", "chmod", "utime", "xattr"), False),
}
MOUNTPOINT = "Mountpoint for S3"
NFS = "NFS"

_kinds: dict[tuple[object, ...], Kind] = {}


def kind_of(mount: Mount) -> Kind:
    key = (mount.device, mount.point, mount.type, mount.source, *mount.options)
    if key not in _kinds:
        _kinds[key] = classify(mount, os.uname().release)
    return _kinds[key]


def classify(mount: Mount, kernel_release: str, proc: str = "/proc") -> Kind:
    options = mount.options
    if mount.local:
        return Kind("local disk", HOST, HOST)
    if mount.type in ("nfs", "nfs4"):
        flock, fcntl = (
            HOST if {"nolock", "local_lock=all", f"local_lock={family}"} & set(options) else CLUSTER
            for family in ("flock", "posix")
        )
        return Kind(NFS, flock, fcntl, "mkdir", _NFS_ADVICE if HOST in (flock, fcntl) else None)
    if mount.type == "lustre":
        if "flock" in options:
            return Kind("Lustre", CLUSTER, CLUSTER, "mkdir")
        # Releases before 2.12.3 have no locks by default, and print no option for that.
        scope = HOST if "localflock" in options else FAILS if "noflock" in options else UNKNOWN
        return Kind("Lustre", scope, scope, "mkdir", "mount with -o flock on every client")
    if mount.type == "gpfs":
        return Kind("GPFS", HOST, CLUSTER, "mkdir")
    if mount.type == "beegfs":
        scope = _beegfs_scope(options, proc)
        return Kind("BeeGFS", scope, scope, "mkdir", None if scope == CLUSTER else "set tuneUseGlobalFileLocks=true")
    if mount.type in ("cifs", "smb3"):
        if "nobrl" in options:
            return Kind("SMB", HOST, HOST, advice="mount without nobrl, for kernel locks across hosts")
        sends_flock = [int(number) for number in re.findall(r"\d+", kernel_release)[:2]] >= [5, 5]
        return Kind("SMB", CLUSTER if sends_flock else HOST, CLUSTER)
    if mount.type == "dvs":
        return Kind("Cray DVS", FAILS, UNKNOWN)
    if mount.type == "vboxsf":
        return Kind("VirtualBox shared folder", HOST, HOST)
    if mount.type.startswith("fuse"):
        program = mount.type.partition(".")[2] or mount.source
        if "mountpoint-s3" in (program, mount.source):
            return _mountpoint(mount, proc)
        return _FUSE_KINDS.get(program, Kind("FUSE"))
    return Kind(mount.type)


def _beegfs_scope(options: list[str], proc: str) -> str:
    """The setting is not a mount option. Each client lists it with its configuration file."""
    own_file = [option.replace("=", " = ", 1) for option in options if option.startswith("cfgFile=")]
    answers = set()
    for text in _contents(f"{proc}/fs/beegfs/*/config"):
        if all(line in text for line in own_file):
            answers.update(re.findall(r"tuneUseGlobalFileLocks\s*=\s*(\w+)", text))
    return CLUSTER if answers and answers <= {"1", "true"} else HOST


def _mountpoint(mount: Mount, proc: str) -> Kind:
    """Its flags are not mount options either, but its command line shows them, if that is in view."""
    known = dict(_MOUNTPOINT)
    protocol: str | None = "listing"
    for command in _contents(f"{proc}/[0-9]*/cmdline"):
        program, *arguments = command.split("\0")
        if basename(program) == "mount-s3" and mount.point in [word.rstrip("/") for word in arguments]:
            flags = {word.partition("=")[0] for word in arguments}
            known.update(unlink="--allow-delete" in flags, overwrite="--allow-overwrite" in flags)
            is_fresh = re.search(r"\0--metadata-ttl[=\0](minimal|0)\0", command)
            if flags & {"--cache", "--metadata-ttl"} and not is_fresh:
                protocol = None
    complete = known.get("unlink") and known.get("overwrite")
    advice = None if complete else "mount with --allow-delete and --allow-overwrite"
    return Kind(MOUNTPOINT, HOST, HOST, protocol, advice, known)


def _contents(pattern: str) -> list[str]:
    texts = []
    for path in glob.glob(pattern):
        try:
            texts.append(os.fsdecode(mounts.read_file(path)))
        except OSError:
            continue  # gone, or somebody else's
    return texts

"""Which lock a mount gets, as a table. Nothing is mounted."""

from types import SimpleNamespace

import pytest

from fsshim.base import settings
from fsshim.filesystem import kinds, mounts, probe
from fsshim.locks import choice

NFS4, NOLOCK = "nfs4 filer:/ rw,vers=4.2", "nfs filer:/ rw,vers=3,nolock"
MOUNTPOINT, RCLONE, UNKNOWN = "fuse mountpoint-s3 rw", "fuse.rclone remote: rw", "fuse /dev/fuse rw"
REDIS = "redis://server"

# The mount's line, what a probe finds missing, FSSHIM_LOCKS and the family -> the locks that are taken.
TABLE = [
    ("ext4 /dev/sda1 rw", "", "files", "flock", "kernel"),
    ("ext4 /dev/sda1 rw", "", settings.INVALID, "flock", "kernel"),
    (NFS4, "", "auto", "flock", "kernel"),
    (NFS4, "", "auto", "publish", "kernel own files"),
    (NFS4, "flock", "auto", "flock", "own files"),
    (NFS4, "flock", "auto", "fcntl", "kernel"),
    (NFS4, "flock", "local", "flock", "own"),
    (NFS4, "", "files", "fcntl", "kernel own files"),
    (NFS4, "", REDIS, "flock", "kernel own redis"),
    (NFS4, "", "off", "flock", ""),
    (NFS4, "", settings.INVALID, "flock", "refused"),
    (NOLOCK, "", "auto", "flock", "kernel own files"),
    (NOLOCK, "", "local", "flock", "kernel"),
    (NOLOCK, "random-write", "auto", "flock", "kernel own"),  # the HDFS gateway
    ("lustre mds:/ rw,flock", "", "auto", "flock", "kernel"),
    ("lustre mds:/ rw,localflock", "", "auto", "fcntl", "kernel own files"),
    ("lustre mds:/ rw,noflock", "", "auto", "flock", "own files"),
    ("gpfs fs1 rw", "", "auto", "flock", "kernel own files"),
    ("gpfs fs1 rw", "", "auto", "fcntl", "kernel"),
    ("cifs //server/share rw,nobrl", "", "auto", "flock", "kernel"),
    ("fuse.gcsfuse bucket rw", "", "auto", "flock", "kernel own files"),
    ("fuse.s3fs s3fs rw", "", "auto", "flock", "kernel own files"),
    ("fuse.fuse_dfs fuse_dfs rw", "", "auto", "flock", "kernel own"),
    ("fuse.fuse_dfs fuse_dfs rw", "", "off", "publish", "kernel own files"),
    ("fuse blobfuse2 rw", "", "auto", "flock", "kernel"),
    (MOUNTPOINT, "", "auto", "flock", "kernel own files"),
    (MOUNTPOINT, "unlink", "auto", "flock", "kernel own"),
    (MOUNTPOINT, "unlink", "files", "flock", "refused"),
    (MOUNTPOINT, "unlink", "files", "publish", "kernel own"),
    (RCLONE, "read-back", "auto", "flock", "kernel own files"),
    (RCLONE, "read-back merge-directory", "auto", "flock", "kernel own"),
    (RCLONE, "", "auto", "flock", "kernel"),  # with a write cache
    (UNKNOWN, "", "auto", "flock", "kernel"),
    (UNKNOWN, "", "auto", "publish", "kernel own"),
    (UNKNOWN, "append", "auto", "publish", "kernel own files"),
    (UNKNOWN, "rename", "local", "publish", "kernel own files"),
]


@pytest.mark.parametrize("line, lacks, mode, family, expected", TABLE)
def test_choice(monkeypatch, line, lacks, mode, family, expected):
    path = mounts.Place("/mnt/data/file")
    path.mount = mounts.Mount(f"40 25 0:52 / /mnt/data rw - {line}")
    known = {**kinds.kind_of(path.mount).known, **dict.fromkeys(lacks.split(), False)}
    if "noflock" in line:
        known.update(flock=False, fcntl=False)

    def missing(*names):
        return [name for name in names if not known.get(name, True)]

    chosen = SimpleNamespace(current=lambda: SimpleNamespace(locks=mode), INVALID=settings.INVALID)
    monkeypatch.setattr(choice, "settings", chosen)
    monkeypatch.setattr(choice.report, "alarm", lambda _: None)
    monkeypatch.setattr(probe, "known", lambda _, name: known.get(name))
    monkeypatch.setattr(probe, "missing", lambda _, *names: missing(*names))
    monkeypatch.setattr(probe, "ask", lambda _, names: {name: probe.Answer(not missing(name)) for name in names})
    try:
        plan = choice.choose(path, family, probe.scope(path, "fcntl" if family == "fcntl" else "flock"), missing)
        taken = " ".join(filter(None, [plan.kernel and "kernel", plan.own and "own", plan.backend]))
    except choice.Refused:
        taken = "refused"
    assert taken == expected

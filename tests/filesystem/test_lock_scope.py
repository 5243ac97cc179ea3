"""How far locks reach, read from lines of the mount table."""

import pytest

from fsshim.filesystem.kinds import CLUSTER, FAILS, HOST, UNKNOWN, classify
from fsshim.filesystem.mounts import Mount

FUSE = "rw,user_id=1000,group_id=1000,default_permissions"
NFS3 = "nfs filer:/export rw,vers=3,rsize=1048576,hard,{}proto=tcp,timeo=600,sec=sys,local_lock={},addr=10.0.0.2"
NFS4 = "nfs4 filer:/export rw,vers=4.1,rsize=1048576,hard,proto=tcp,sec=sys,local_lock={},addr=10.0.0.2"
LUSTRE = "lustre 10.0.0.2@o2ib:/scratch rw,{}lazystatfs"
CIFS = "cifs //account.file.example/share rw,vers=3.1.1,cache=strict,{}serverino"
BEEGFS = "beegfs beegfs_nodev rw,cfgFile=/etc/beegfs/{}.conf"

# type, source and options -> flock, fcntl, the sound file protocol
TABLE = {
    "ext4 /dev/sda1 rw": (HOST, HOST, None),
    f"fuse mountpoint-s3 {FUSE}": (HOST, HOST, "listing"),
    f"fuse.fuse_dfs fuse_dfs {FUSE}": (HOST, HOST, None),
    f"fuse.gcsfuse my-bucket {FUSE}": (HOST, HOST, "mkdir"),
    f"fuse blobfuse2 {FUSE}": (HOST, HOST, None),
    f"fuse.rclone remote:my\\040bucket {FUSE}": (HOST, HOST, "listing"),
    f"fuse.s3fs s3fs {FUSE}": (HOST, HOST, "listing"),
    f"fuse.goofys my-bucket {FUSE}": (HOST, HOST, None),
    f"fuse.alluxio-fuse alluxio-fuse {FUSE}": (HOST, HOST, None),
    # Azure ML and Databricks do not document their lines.
    f"fuse /dev/fuse {FUSE}": (UNKNOWN, UNKNOWN, None),
    f"fuse.sshfs nfs:/lustre {FUSE},flock": (UNKNOWN, UNKNOWN, None),
    LUSTRE.format("flock,"): (CLUSTER, CLUSTER, "mkdir"),
    LUSTRE.format("localflock,"): (HOST, HOST, "mkdir"),
    LUSTRE.format("noflock,"): (FAILS, FAILS, "mkdir"),
    LUSTRE.format(""): (UNKNOWN, UNKNOWN, "mkdir"),
    NFS3.format("", "none"): (CLUSTER, CLUSTER, "mkdir"),
    NFS3.format("nolock,", "all"): (HOST, HOST, "mkdir"),
    NFS3.format("", "flock"): (HOST, CLUSTER, "mkdir"),
    NFS3.format("", "posix"): (CLUSTER, HOST, "mkdir"),
    NFS4.format("none"): (CLUSTER, CLUSTER, "mkdir"),
    NFS4.format("all"): (HOST, HOST, "mkdir"),
    "gpfs fs1 rw": (HOST, CLUSTER, "mkdir"),
    BEEGFS.format("default"): (HOST, HOST, "mkdir"),
    BEEGFS.format("global"): (CLUSTER, CLUSTER, "mkdir"),
    BEEGFS.format("unlisted"): (HOST, HOST, "mkdir"),
    "dvs /gpfs/home rw,cache,attrcache_timeout=3": (FAILS, UNKNOWN, None),
    CIFS.format(""): (CLUSTER, CLUSTER, None),
    CIFS.format("nobrl,"): (HOST, HOST, None),
    "vboxsf share rw,uid=1000": (HOST, HOST, None),
    "drvfs C:\\134 rw,case=off": (UNKNOWN, UNKNOWN, None),
    "9p drvfs rw,aname=drvfs;path=C:\\134": (UNKNOWN, UNKNOWN, None),
    "virtiofs drvfsC0 rw": (UNKNOWN, UNKNOWN, None),
    "newfs server:/ rw,flock": (UNKNOWN, UNKNOWN, None),
}


def line(tail):
    return Mount(f"40 25 0:52 / /mnt/data rw,relatime shared:7 - {tail}")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("tail", TABLE)
def test_scope(tail, tmp_path):
    for name, value in (("default", 0), ("global", 1)):
        write(
            tmp_path / f"fs/beegfs/{name}/config",
            f"cfgFile = /etc/beegfs/{name}.conf\ntuneUseGlobalFileLocks = {value}\n",
        )
    kind = classify(line(tail), "6.8.0-45-generic", str(tmp_path))
    assert (kind.flock, kind.fcntl, kind.protocol) == TABLE[tail]


@pytest.mark.parametrize("release, flock", [("4.18.0-553.el8", HOST), ("5.4.0", HOST), ("5.15.0-1-azure", CLUSTER)])
def test_smb_sends_flock_from_linux_5_5(release, flock):
    assert classify(line(CIFS.format("")), release).flock == flock


@pytest.mark.parametrize(
    "flags, protocol, deletes",
    [
        ([], "listing", False),
        (["--allow-delete"], "listing", True),
        (["--allow-delete", "--cache", "/tmp/minimal"], None, True),
        (["--allow-delete", "--metadata-ttl=60"], None, True),
        (["--allow-delete", "--cache", "/tmp/c", "--metadata-ttl", "minimal"], "listing", True),
    ],
)
def test_mountpoint_is_read_from_its_command_line(tmp_path, flags, protocol, deletes):
    write(tmp_path / "7/cmdline", "\0".join(["/usr/bin/mount-s3", *flags, "bucket", "/mnt/data/", ""]))
    kind = classify(line(f"fuse mountpoint-s3 {FUSE}"), "6.8.0", str(tmp_path))
    assert (kind.protocol, kind.known["unlink"]) == (protocol, deletes)

"""What is taken to be known of each kind of mount."""

import pytest

from fsshim.base.capabilities import CAPABILITIES
from fsshim.filesystem import checks, kinds, lock_checks
from fsshim.filesystem.mounts import Mount

EXPRESS = "data--use1-az4--x-s3"


def classify(tail, point="/mnt/data", proc="/proc"):
    return kinds.classify(Mount(f"40 25 0:52 / {point} rw,relatime - {tail}"), "6.8.0", str(proc))


def test_every_capability_can_be_found_out():
    assert {*checks.CHECKS, *lock_checks.NAMES, "unlink", "advisory-locks"} == set(CAPABILITIES)


@pytest.mark.parametrize(
    "tail, expected",
    [
        ("nfs4 filer:/ rw,vers=4.2", {"rename": True, "replace": True, "fresh-names": False, "update": None}),
        ("nfs4 filer:/ rw,vers=4.2,lookupcache=pos", {"fresh-names": None}),
        ("nfs hdfs:/ rw,vers=3,nolock", {"rename": True, "replace": None}),
        ("cifs //server/share rw,nounix", {"replace": True, "advisory-locks": False}),
        ("cifs //server/share rw,nounix,nobrl", {"advisory-locks": None}),
        ("fuse.fuse_dfs fuse_dfs rw", {"rename": True, "replace": False}),
        ("fuse.gcsfuse bucket rw", {"replace": True, "unlink": None, "rename-directory": None}),
        ("fuse.sshfs host: rw", {"rename": None}),
    ],
)
def test_known_facts(tail, expected):
    assert {name: classify(tail).known.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    "arguments, works",
    [
        (["bucket", "/mnt/data"], set()),
        (["s3://bucket/", "/mnt/data", "-o", "rw,allow-delete,allow-overwrite"], {"unlink", "overwrite"}),
        ([EXPRESS, "/mnt/data"], {"rename"}),
        (
            ["--allow-overwrite", "--incremental-upload", f"s3://{EXPRESS}/run/", "/mnt/data"],
            {"rename", "replace", "overwrite", "append"},
        ),
    ],
)
def test_mountpoint_from_fstab_and_on_s3_express(tmp_path, arguments, works):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/cmdline").write_text("\0".join(["/usr/bin/mount-s3", *arguments, ""]))
    known = classify("fuse mountpoint-s3 rw", proc=tmp_path).known
    assert {name for name in ("unlink", "overwrite", "rename", "replace", "append") if known[name]} == works


@pytest.mark.parametrize(
    "daemon, may_end_uploads", [(None, True), ("NSpid:\t7\t1\n", True), ("NSpid:\t7\n", False)], ids=str
)
def test_whether_mountpoint_can_tell_a_child_from_its_parent(tmp_path, daemon, may_end_uploads):
    for process, status in ("self", "NSpid:\t9\n"), ("7", daemon):
        if status:
            (tmp_path / process).mkdir()
            (tmp_path / process / "status").write_text(status)
    if daemon:
        (tmp_path / "7/cmdline").write_text("mount-s3\0bucket\0/mnt/data\0")
    kind = classify("fuse mountpoint-s3 rw", proc=tmp_path)
    assert (kinds.Quirk.CHILD_CLOSE_MAY_END_UPLOAD in kind.quirks) == may_end_uploads
    # Out of view, nothing is guessed that a flag or the kind of bucket could change.
    assert {kind.known.get(name) for name in ("rename", "replace", "append", "write-after-fsync")} == {daemon and False}


def test_every_quirk_belongs_to_some_kind():
    lines = ["nfs f:/ rw", "nfs4 f:/ rw", "cifs //s rw", "fuse mountpoint-s3 rw"]
    lines += [f"fuse.{program} bucket rw" for program in ("gcsfuse", "rclone", "s3fs")]
    assert {quirk for line in lines for quirk in classify(line).quirks} == set(kinds.Quirk)

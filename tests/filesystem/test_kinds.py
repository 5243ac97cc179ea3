"""What is taken to be known of each kind of mount, and that the real clients agree."""

import json

import pytest

from fsshim.base.capabilities import CAPABILITIES
from fsshim.filesystem import checks, kinds, lock_checks
from fsshim.filesystem.mounts import Mount
from support.clients import STORES, Clients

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


@pytest.mark.parametrize("profile, kind", [("gcsfuse-defaults", "gcsfuse"), ("gcsfuse", "FUSE")])
def test_gcsfuse_in_a_pod(mount, jobs, profile, kind):
    m = mount(profile, subtype=None, fsname="my-bucket", permissions=True)
    found = json.loads(jobs.cli("probe", "--json", m.path).stdout)["mount"]
    assert (found["type"], found["kind"]) == ("fuse", kind)


@pytest.fixture(scope="module")
def clients():
    with Clients() as clients:
        yield clients


@pytest.mark.parametrize("store", STORES)
def test_real_clients_do_what_is_known_of_them(clients, store):
    with clients.open(store) as bucket:
        found = json.loads(bucket.jobs.cli("probe", "--json", bucket.path).stdout)
        answers = found["capabilities"]
        kind = classify(f"{found['mount']['type']} bucket rw")
        assert kind.known and {name: answers[name]["supported"] for name in kind.known} == kind.known
        assert {answers[name]["source"] for name, works in kind.known.items() if works} == {"probed"}
        assert None not in [answer["supported"] for answer in answers.values()]
        assert list(bucket.stored().iterdir()) == []
        assert ("--vfs-cache-mode" in (found["advice"] or "")) == (store == "rclone")
        if store == "rclone":
            assert not any(answers[name]["supported"] for name in kind.missing_together[0])
        if store == "s3fs":
            assert answers["rename-directory"]["supported"] is False
        in_a_pod = classify("fuse bucket rw,default_permissions,allow_other", bucket.path)
        assert (in_a_pod.name == "gcsfuse") == (store == "gcsfuse")

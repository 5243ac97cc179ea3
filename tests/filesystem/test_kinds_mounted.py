"""What is taken to be known of each kind of mount agrees with the models and with the real clients."""

import json

import pytest

from fsshim.filesystem import kinds
from fsshim.filesystem.kinds import FAILS, HOST, UNKNOWN
from fsshim.filesystem.mounts import Mount
from support.clients import STORES, Clients


def classify(tail, point="/mnt/data"):
    return kinds.classify(Mount(f"40 25 0:52 / {point} rw,relatime - {tail}"), "6.8.0")


@pytest.mark.parametrize(
    "profile, overrides, expected",
    [
        ("gcsfuse", {"subtype": "gcsfuse"}, (HOST, "files", True)),
        ("rclone", {}, (HOST, "kernel", False)),
        ("healthy", {}, (HOST, "kernel", False)),
        ("nfs4", {}, (UNKNOWN, "kernel", False)),
        ("nolocks-37", {}, (FAILS, "files", False)),
    ],
)
def test_probe_names_redis_unless_locks_are_known_to_reach_other_hosts(mount, jobs, profile, overrides, expected):
    found = json.loads(jobs.cli("probe", "--json", mount(profile, **overrides).path).stdout)["locks"]
    for lock in (found["flock"], found["fcntl"]):
        assert (lock["scope"], lock["strategy"], lock["across_hosts"]) == expected
        assert ("redis://" in (lock["advice"] or "")) != lock["across_hosts"]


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

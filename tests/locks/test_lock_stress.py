"""Holds never overlap and nobody starves, on two hosts and while holders are killed."""

import pytest

from support.lock_stress import stress
from support.lockers import two_hosts
from support.redis_server import redis_server

PROCESSES = 8


def check(outcome, mounts):
    assert (outcome.overlaps, outcome.kills) == (0, 2)
    assert len(outcome.acquisitions) == PROCESSES
    assert outcome.longest_wait < 25 * PROCESSES
    assert "LOST" not in outcome.stderr
    assert [path.name for path in mounts[0].backing.iterdir()] == ["contested"]


def test_host_only_locks_overlap_without_fsshim(mount, jobs):
    outcome = stress(jobs, two_hosts(mount, "gcsfuse", subtype="gcsfuse"), 4, 200, 0, seed=1, shim=False)
    assert outcome.overlaps > 0


@pytest.mark.parametrize(
    "profile, overrides, family",
    [("nolocks-37", {}, "lockf"), ("healthy", {"fsname": "mountpoint-s3"}, "flock")],
    ids=["folders-as-claims", "files-as-claims"],
)
def test_lock_files(mount, jobs, profile, overrides, family):
    mounts = two_hosts(mount, profile, **overrides)
    check(stress(jobs, mounts, PROCESSES, 200, 2, seed=2, family=family, env={"FSSHIM_LEASE": 3}), mounts)


def test_redis_on_rclone(mount, jobs):
    mounts = two_hosts(mount, "rclone")
    with redis_server() as server:
        env = {"FSSHIM_LOCKS": server.url, "FSSHIM_LEASE": 3}
        check(stress(jobs, mounts, PROCESSES, 200, 2, seed=3, env=env), mounts)

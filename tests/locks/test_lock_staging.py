"""A lock on a file that is written through a local copy: each holder finds what the last one wrote."""

import pytest

from support.lockers import Locker, names_in, two_hosts
from support.redis_server import redis_server

COUNTING = """
import fcntl, sys

folder, lock = sys.argv[1], getattr(fcntl, sys.argv[2])
for turn in range(6):
    with open(f"{folder}/count", "r+") as file:
        lock(file, fcntl.LOCK_EX)
        count = int(file.read())
        file.seek(0)
        file.write(str(count + 1))
        if turn % 2:  # else the close does both
            file.flush()
            lock(file, fcntl.LOCK_UN)
    with open(f"{folder}/rows", "a+") as file:
        lock(file, fcntl.LOCK_EX)
        file.seek(0)
        print(len(file.readlines()), file=file, flush=True)
    with open(f"{folder}/guard", "a") as guard:
        lock(guard, fcntl.LOCK_EX)
        with open(f"{folder}/guarded") as file:
            count = int(file.read())
        with open(f"{folder}/guarded", "w") as file:
            file.write(str(count + 1))
"""


def count(jobs, places, family, **options):
    backing = places[0][0].backing
    for name in ("count", "guarded"):
        (backing / name).write_text("0")
    for job in [jobs.start(COUNTING, each.path, family, host=host, **options) for each, host in places]:
        job.finish()
    total = 6 * len(places)
    assert [(backing / name).read_text() for name in ("count", "guarded")] == [str(total)] * 2
    assert (backing / "rows").read_text().split() == list(map(str, range(total)))
    assert names_in(backing) == ["count", "guard", "guarded", "rows"]


@pytest.mark.parametrize("profile, family", [("s3", "flock"), ("hdfs", "lockf"), ("rclone", "flock")])
def test_read_modify_write_on_one_host(mount, jobs, profile, family):
    count(jobs, [(mount(profile), None)] * 3, family)


@pytest.mark.parametrize(
    "profile, overrides, family", [("s3", {"fsname": "mountpoint-s3"}, "lockf"), ("hdfs", {"locks": 38}, "flock")]
)
def test_read_modify_write_on_two_hosts(mount, jobs, profile, overrides, family):
    count(jobs, list(zip(two_hosts(mount, profile, **overrides), "ab")) * 2, family)


def test_read_modify_write_with_redis_on_rclone(mount, jobs):
    # A lock cannot make a cached view fresh.
    hosts = two_hosts(mount, "rclone", options=["--dir-cache-time", "0", "--attr-timeout", "0"])
    with redis_server() as server:
        count(jobs, list(zip(hosts, "ab")), "flock", env={"FSSHIM_LOCKS": server.url})


def test_a_lock_on_a_copy_excludes_readers_of_the_mount(mount, jobs):
    folder = mount("hdfs")
    (folder.backing / "f").write_text("old")
    reader, native = (Locker(jobs, folder.path / "f", mode="r", shim=shim) for shim in (True, False))
    writer = Locker(jobs, folder.path / "f", mode="r+")
    writer.do("lock(file, EX); file.write('new'); file.flush()")
    assert not reader.can_lock("SH") and not native.can_lock("SH")
    writer.do("lock(file, UN)")
    assert (folder.backing / "f").read_text() == "new"
    reader.do("lock(file, SH); assert file.read() == 'new'")
    assert not writer.can_lock()


def test_a_lock_stays_when_its_file_moves_to_a_copy(mount, jobs):
    folder = mount("hdfs")
    writer = Locker(jobs, folder.path / "f", mode="w")
    writer.do("lock(file, EX); file.write('old text'); file.seek(0); file.write('new'); file.flush()")
    reader = Locker(jobs, folder.path / "f", mode="r")
    assert not reader.can_lock("SH")
    assert writer.ask("fcntl.lockf(file, EX, 1, 1)") == "ENOLCK"
    writer.do("lock(file, UN)")
    assert (folder.backing / "f").read_text() == "new text"
    assert reader.can_lock()


def test_unlocking_publishes_the_rows_of_other_files(mount, jobs):
    folder = mount("s3")
    (folder.backing / "log").write_text("old\n")
    writer = Locker(jobs, folder.path / "guard", cwd=folder.path)
    writer.do("log = open('log', 'a')")
    for row in range(3):
        writer.do(f"lock(file, EX); print({row}, file=log, flush=True); lock(file, UN)")
        assert (folder.backing / "log").read_text().split() == ["old", *map(str, range(row + 1))]

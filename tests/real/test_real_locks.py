"""Locks on the real clients that have rules of their own: versions, cached listings, and mandatory locks."""

import time
from functools import partial

import pytest

from support import supervised
from support.lockers import Locker
from support.real_jobs import litter
from support.supervised import UNPATCHED

APPEND = """
    import fcntl, sys

    for _ in sys.stdin:
        with open(sys.argv[1], "a+") as file:
            print("open")
            input()
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            print(len(file.readlines()), file=file)
        print("closed")
"""


@pytest.mark.parametrize("door", ["patches", "native"])
def test_each_holder_finds_the_version_that_the_last_one_wrote(real, door):
    bucket = real("gcsfuse")
    script = bucket.jobs.script(APPEND)
    start = bucket.jobs.start_python if door == "patches" else partial(supervised.start, bucket.jobs, *UNPATCHED)
    hosts = [start(script, path / "rows", host=host) for path, host in zip((bucket.path, bucket.other), "ab")]
    for _ in range(3):
        for step in "open", "closed":
            for host in hosts:
                host.send()
                host.expect(step)
    for host in hosts:
        host.finish()
    assert (bucket.stored() / "rows").read_text().split() == list("012345")


@pytest.mark.parametrize("kind", ["s3fs", "rclone"])
def test_hosts_exclude_each_other_by_default_although_listings_are_cached(real, kind):
    bucket = real(kind)
    (bucket.path / "f").write_text("data")
    first, second = (
        Locker(bucket.jobs, path / "f", mode="r", host=host, env={"FSSHIM_LEASE": 3})
        for path, host in ((bucket.path, "a"), (bucket.other, "b"))
    )
    for holder, rival in (first, second), (second, first):
        holder.do("lock(file, EX)")
        assert not rival.can_lock("SH")
        holder.do("lock(file, SH)")
        assert rival.can_lock("SH") and not rival.can_lock("EX")
        rival.begin("lock(file, EX); lock(file, UN)")
        holder.do("lock(file, UN)")
        assert rival.result() == "ok"
    first.do("lock(file, EX)")
    until = time.monotonic() + 4
    while time.monotonic() < until:
        assert not second.can_lock(), "a claim that is renewed stands"
    first.job.kill()
    second.do("lock(file, EX); lock(file, UN)")
    assert "LOST" not in second.job.finish().stderr
    assert litter(bucket.stored()) == []


CONTENDING = """
    import fcntl, os, sys, time

    with open(sys.argv[1]) as file:
        for _ in range(8):
            fcntl.flock(file, fcntl.LOCK_EX)
            os.mkdir("held")  # on a disk that the hosts share
            time.sleep(0.02)
            os.rmdir("held")
            fcntl.flock(file, fcntl.LOCK_UN)
"""


@pytest.mark.parametrize("kind", ["s3fs", "rclone"])
def test_hosts_that_contend_never_overlap(real, kind):
    bucket = real(kind)
    (bucket.path / "f").write_text("data")
    places = [(bucket.path, "a"), (bucket.other, "b")] * 2
    for job in [bucket.jobs.start(CONTENDING, path / "f", host=host) for path, host in places]:
        assert "LOST" not in job.finish().stderr
    assert litter(bucket.stored()) == []


MANDATORY = """
    import fcntl, sys

    def kinds_open_to(lock):
        kinds = []
        for kind in "SH", "EX":
            with open(sys.argv[2], "r+") as file:
                try:
                    lock(file, getattr(fcntl, f"LOCK_{kind}") | fcntl.LOCK_NB)
                    lock(file, fcntl.LOCK_UN)
                    kinds.append(kind)
                except (BlockingIOError, PermissionError):
                    pass
        return kinds

    def check(lock, kinds):
        assert kinds_open_to(lock) == kinds_open_to(lock.__wrapped__) == kinds
        with open(sys.argv[1], "a") as file:
            file.write("row ")

    open(sys.argv[1], "w").close()
    for lock, mode in (fcntl.flock, "r"), (fcntl.flock, "a"), (fcntl.lockf, "r+"):
        with open(sys.argv[1], mode) as holder:
            lock(holder, fcntl.LOCK_EX)
            check(lock, [])
            lock(holder, fcntl.LOCK_UN)
            lock(holder, fcntl.LOCK_SH)
            check(lock, ["SH"])
            lock(holder, fcntl.LOCK_UN)
        check(lock, ["SH", "EX"])
"""


def test_a_lock_on_smb_excludes_other_locks_and_no_write(real):
    share = real("smb")
    share.jobs.run(MANDATORY, share.path / "f", share.other / "f")
    assert (share.stored() / "f").read_text() == "row " * 9

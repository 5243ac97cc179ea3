"""What a lock leaves on a mount, what it costs there, and what it says."""

import pytest

from support.lockers import Locker, names_in

READING = """
import os, sys
from fsshim import locks

path = os.path.abspath("f")
plan = locks.reader_plan(path, sys.argv[1])
print(plan.kernel, plan.backend, locks.Lock(path, sys.argv[1], plan).acquire(shared=True, wait=False))
"""


def test_a_folder_that_objects_imply_outlives_a_claim(mount, jobs):
    code = """
        import os
        from fsshim import locks

        os.makedirs("run/1")
        for shared in False, True:
            lock = locks.Lock(os.path.abspath("run/1/f"), "flock")
            assert lock.acquire(shared)
            lock.release()
        open("run/1/f", "w").close()
    """
    folder = mount("s3")
    jobs.run(code, cwd=folder.path)
    assert [change for change in folder.log if change.kind == "create" and "/v1." in change.path]
    assert names_in(folder.backing) == ["run", "run/1", "run/1/f"]


def test_read_only_credentials_lock_this_host(mount, jobs):
    folder = mount("s3-readonly")
    (folder.backing / "f").write_text("weights")
    holder, rival = (
        Locker(jobs, folder.path / "f", mode="r", env={"FSSHIM_ASSUME": f"{folder.path}=unlink"}) for _ in "ab"
    )
    holder.do("lock(file, EX)")
    assert not rival.can_lock("SH")
    holder.do("lock(file, UN)")
    assert rival.can_lock("SH")
    assert "cannot be written (Input/output error)" in holder.job.finish().stderr


@pytest.mark.parametrize("profile", ["healthy", "s3", "gcsfuse-defaults", "hdfs"])
def test_a_reader_writes_nothing_and_meets_this_hosts_writer(mount, jobs, profile):
    folder = mount(profile)
    (folder.backing / "f").write_text("old")
    for family in "flock", "fcntl":
        assert jobs.run(READING, family, cwd=folder.path).stdout == "True None True\n"
    assert folder.log == []
    if profile != "healthy":  # where the library's own lock does it
        Locker(jobs, folder.path / "f", mode="r").do("lock(file, EX)")
        assert jobs.run(READING, "flock", cwd=folder.path).stdout == "True None False\n"


def test_a_reader_makes_a_claim_where_others_write_in_place_without_locks(mount, jobs):
    folder = mount("nolocks-37")
    (folder.backing / "f").write_text("old")
    assert jobs.run(READING, "flock", cwd=folder.path).stdout == "False files True\n"


def test_a_job_on_several_hosts_is_told_once_that_locks_reach_only_one(mount, jobs, tmp_path):
    code = """
        import fcntl, sys
        for path in sys.argv[1:]:
            fcntl.flock(open(path, "a"), fcntl.LOCK_EX)
    """
    paths = [folder / name for folder in (mount("healthy").path, mount("nfs4").path, tmp_path) for name in "ab"]
    for env, lines in [
        ({"SLURM_JOB_NUM_NODES": 2}, 1),
        ({"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}, 1),
        ({"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8, "SLURM_NNODES": "many"}, 0),
    ]:
        said = jobs.run(code, *paths, env=env).stderr
        assert said.count("\n") == said.count("reach only this host, and this job runs on several") == lines


def test_a_lock_folder_is_not_followed_through_a_link(mount, jobs, tmp_path):
    folder = mount("nolocks-37")
    locker = Locker(jobs, folder.path / "f")
    locker.do("lock(file, EX)")
    (lock_folder,) = folder.backing.glob(".fsshim-lock-*")
    locker.do("lock(file, UN)")
    lock_folder.symlink_to(tmp_path)
    assert locker.ask("lock(file, EX)") == "ENOLCK" and "is a link" in locker.message

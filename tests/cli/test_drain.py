"""`fsshim pending` and `fsshim drain`, for one user and for root."""

import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

NOBODY = 65534
# It loads all that it needs first, since the user may be unable to read this interpreter.
WRITER = """
    import os, sys
    from fsshim.cli import owners
    owners._import_all()
    if user := int(sys.argv[2]):
        os.setgroups([]), os.setgid(user), os.setuid(user)
    with open(sys.argv[1], "w+b") as file:
        file.write(b"ab"), file.flush(), file.seek(0), file.write(b"c"), file.truncate(2)
        print("ready"), input()
"""


@pytest.fixture
def shared(jobs):
    """A folder that every user can reach."""
    folder = Path(tempfile.mkdtemp())
    (folder / "scratch").mkdir()
    for each in folder, folder / "scratch":
        each.chmod(0o1777)
    yield folder
    shutil.rmtree(folder / "scratch")


def leave_work(jobs, m, name, user=0, **options):
    job = jobs.start(WRITER, m.path / name, user, **options)
    job.expect("ready")
    with m.fail(errno.ENOSPC, kinds="write", repeat=True):
        job.send()
        job.finish(check=False)
        jobs.kill_everything(job)


def pending(jobs, *folders):
    work = json.loads(jobs.cli("pending", "--json", *folders).stdout)["pending"]
    return sorted((each["user"], each["state"], os.path.basename(each["path"])) for each in work)


def test_a_user_lists_and_drains_dead_work_and_leaves_live_work(mount, jobs):
    m = mount("hdfs")
    assert jobs.cli("pending").stdout == "nothing is pending\n"
    leave_work(jobs, m, "dead")
    live = jobs.start(WRITER, m.path / "live", 0)
    live.expect("ready")
    assert [each[1:] for each in pending(jobs)] == [("in progress", "live"), ("waiting", "dead")]
    doctor = jobs.cli("doctor", ".").stdout
    assert f"never reached a mount, such as {m.path}/dead" in doctor and "should work" not in doctor
    jobs.cli("drain", env={"FSSHIM_SKIP_MOUNTS": m.path})
    assert (m.backing / "dead").read_bytes() == b"cb" and [each[2] for each in pending(jobs)] == ["live"]
    live.send()
    live.finish()


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to act as two users")
def test_root_drains_each_users_work_as_that_user(shared, mount, jobs):
    m = mount("hdfs", point=shared / "mount", permissions=True)
    m.backing.chmod(0o777)
    env = {"FSSHIM_SCRATCH": shared / "scratch"}
    (m.backing / "closed").mkdir()
    (m.backing / "closed").chmod(0o777)
    for name, user in ("roots", 0), ("theirs", NOBODY), ("closed/theirs2", NOBODY):
        leave_work(jobs, m, name, user, env=env)
    # Root could publish there, but the user no longer can.
    os.chown(m.backing / "closed", 0, 0)
    os.chmod(m.path / "closed", 0o700)
    (shared / "scratch" / "fsshim-12345").symlink_to(shared / "scratch" / "fsshim-0")
    os.lchown(shared / "scratch" / "fsshim-12345", 12345, 12345)
    users = [(user, name) for user, _, name in pending(jobs, shared / "scratch")]
    assert sorted(users) == [("nobody", "theirs"), ("nobody", "theirs2"), ("root", "roots")]

    done = jobs.cli("drain", shared / "scratch", check=False)
    assert done.returncode == 1 and f"nobody: {m.path}/closed/theirs2: failed" in done.stdout
    assert [(m.backing / name).read_bytes() for name in ("roots", "theirs")] == [b"cb", b"cb"]
    assert (m.backing / "closed" / "theirs2").read_bytes() != b"cb"
    assert {path.lstat().st_uid for path in (shared / "scratch" / f"fsshim-{NOBODY}").rglob("*")} == {NOBODY}


def test_the_flushed_rows_of_a_killed_job_are_pending(mount, jobs):
    m = mount("databricks")
    (m.backing / "log").write_text("old\n")
    code = """
        import contextlib, sys
        log = open(sys.argv[1], "a")
        print("open"), input()
        for row in range(127):
            with contextlib.suppress(OSError):
                print(row, file=log, flush=True)
        print("written"), input()
    """
    job = jobs.start(code, m.path / "log")
    job.expect("open")
    with m.fail(errno.ENOSPC, repeat=True):
        job.send()
        job.expect("written")
        jobs.kill_everything(job)
    assert [each[1:] for each in pending(jobs)] == [("waiting", "log")]
    assert "should work" not in jobs.cli("doctor", ".").stdout
    jobs.cli("drain")
    assert (m.backing / "log").read_text().split() == ["old", *map(str, range(127))] and not pending(jobs)

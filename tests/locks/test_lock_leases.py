"""Holders on other hosts that die, stop or have another time of day, and a protocol that is cut short."""

import errno
import shutil
import signal
import time

import pytest

from support import Unavailable
from support.lockers import Locker, names_in, two_hosts
from support.redis_server import redis_server

LEASE = 2
CLAIMS = ".fsshim-lock-*/v1.*"
IS_LOST = "import sys; from fsshim import locks; print(locks.is_lost_on_this_host(sys.argv[1]))"


@pytest.fixture(params=["files", "redis"])
def env(request):
    if request.param == "files":
        yield {"FSSHIM_LOCKS": "files", "FSSHIM_LEASE": LEASE}
    else:
        with redis_server() as server:
            yield {"FSSHIM_LOCKS": server.url, "FSSHIM_LEASE": LEASE}


def test_a_lease_ends_when_its_holder_stops_and_not_when_clocks_differ(mount, jobs, env):
    if not shutil.which("faketime"):
        raise Unavailable("faketime is not installed")
    here, there = two_hosts(mount, "hdfs")
    (here.backing / "f").write_text("old")
    holder = Locker(jobs, here.path / "f", mode="r+", host="a", env=env)
    rival = Locker(jobs, there.path / "f", mode="r", env=env, prefix=["faketime", "-f", "+1h"])
    rival.do(f"assert time.time() > {time.time() + 3000}")
    holder.do("lock(file, EX)")
    until = time.monotonic() + 1.5 * LEASE
    while time.monotonic() < until:
        assert not rival.can_lock()

    assert jobs.run(IS_LOST, here.path / "f", host="a", env=env).stdout == "False\n"
    holder.do("file.write('new'); file.flush()")
    holder.job.send_signal(signal.SIGSTOP)
    rival.do("lock(file, EX); lock(file, UN)")
    found = (here.backing / "f").read_text()  # a flush may be published while the lock still holds
    # Under faketime a thread's timed wait is too long for it to renew its own lease.
    rival = Locker(jobs, there.path / "f", mode="r", env=env)
    rival.do("lock(file, EX)")
    assert jobs.run(IS_LOST, here.path / "f", host="a", env=env).stdout == "True\n"
    time.sleep(2 * LEASE)  # for the keeper
    holder.job.send_signal(signal.SIGCONT)
    assert holder.ask("file.write('er'); file.flush(); os.fsync(file)") == "ENOLCK"
    assert (here.backing / "f").read_text() == found, "who lost the lock does not publish"
    assert holder.ask("lock(file, EX | NB)") == "busy"
    assert f"LOST THE LOCK on {here.path / 'f'}" in holder.job.finish(check=False).stderr
    rival.job.finish()


def test_single_tries_outlast_a_dead_holder_on_another_host(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    holder = Locker(jobs, here.path / "f", host="a", env={"FSSHIM_LEASE": 1})
    holder.do("lock(file, EX)")
    holder.job.kill()
    holder.job.wait()
    assert not Locker(jobs, there.path / "f", host="b").can_lock()
    time.sleep(1)
    successor = Locker(jobs, there.path / "f", host="b")
    assert successor.can_lock()
    assert "silent for 1 s" in successor.job.finish().stderr
    assert names_in(here.backing) == ["f"]


def test_a_holder_killed_at_any_step_leaves_a_lock_that_can_be_taken(mount, jobs):
    folder = mount("nolocks-37")
    successor = Locker(jobs, folder.path / "f")
    steps = "lock(file, SH); lock(file, UN); lock(file, EX); lock(file, UN)"
    successor.do(steps)
    folder.reset()
    successor.do(steps)
    for step in range(1, len(folder.log) + 1):
        holder = Locker(jobs, folder.path / "f")
        folder.kill(holder.job, at=step, after=True)
        holder.begin(steps)
        assert holder.job.wait() == -signal.SIGKILL
        assert successor.can_lock()
        assert names_in(folder.backing) == ["f"]


def test_a_contender_that_stalls_does_not_join_its_successor(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    slow, quick = Locker(jobs, here.path / "f", host="a"), Locker(jobs, there.path / "f", host="b")
    assert slow.can_lock()
    with here.pause(kinds=["create", "mkdir"], path=CLAIMS) as stall:
        slow.begin("lock(file, EX | NB)")
        stall.wait()
        quick.do("lock(file, EX)")
    assert slow.result() == "busy"
    quick.do("lock(file, UN)")
    assert names_in(here.backing) == ["f"]


def test_a_lock_folder_that_vanishes_as_it_is_made_is_made_again(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    holder, rival = Locker(jobs, here.path / "f", host="a"), Locker(jobs, there.path / "f", host="b")
    assert holder.can_lock()
    with here.fail(errno.ENOENT, kinds="mkdir", path=".fsshim-lock-*") as fault:
        holder.do("lock(file, EX)")
        assert fault.fired
    assert not rival.can_lock()


def test_a_claim_that_is_renewed_as_it_is_broken_stands(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    holder = Locker(jobs, here.path / "f", host="a", env={"FSSHIM_LEASE": 1})
    rival = Locker(jobs, there.path / "f", host="b")
    holder.do("lock(file, EX)")
    with there.pause(kinds=["unlink", "rmdir"], path=CLAIMS) as breaking:
        with here.pause(kinds=["create", "mkdir"], path=CLAIMS) as renewing:
            renewing.wait()
            (old,) = here.backing.glob(CLAIMS)
            assert not rival.can_lock()
            time.sleep(1)
            rival.begin("lock(file, EX | NB)")
            breaking.wait()
        while old.exists():
            time.sleep(0.01)
    assert rival.result() == "busy"
    assert "LOST" not in holder.job.finish().stderr


def test_litter_is_no_obstacle_and_a_newer_format_is(mount, jobs):
    folder = mount("nolocks-37")
    locker = Locker(jobs, folder.path / "f")
    locker.do("lock(file, EX)")
    (lock_folder,) = folder.backing.glob(".fsshim-lock-*")
    (lock_folder / ".DS_Store").touch()
    locker.do("lock(file, UN)")
    assert locker.can_lock()
    (lock_folder / "v2.anything").touch()
    assert not locker.can_lock("SH")
    assert "newer fsshim" in locker.job.finish().stderr


def test_a_wait_can_be_limited(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    holder = Locker(jobs, here.path / "f", host="a")
    for folder, host in (here, "a"), (there, "b"):
        rival = Locker(jobs, folder.path / "f", host=host)
        holder.do("lock(file, EX)")
        rival.do("from fsshim.locks import Lock; own = Lock(path, 'flock'); assert not own.acquire(seconds=0.1)")
        rival.begin("assert own.acquire(seconds=60); own.release()")
        holder.do("lock(file, UN)")
        assert rival.result() == "ok"
    assert names_in(here.backing) == ["f"]

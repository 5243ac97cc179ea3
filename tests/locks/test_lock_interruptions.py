"""A lock bears an exception at any line, greenlets, forks and an abrupt exit."""

import errno
import signal
import textwrap

import pytest

from support.environments import interpreter
from support.lockers import SWEEP, Locker, names_in, two_hosts
from support.redis_server import redis_server
from support.waiting import eventually

WORKS = """
    import fcntl, time
    from fsshim import locks
    from fsshim.calls import locking

    path, step = os.path.abspath("f"), int(sys.argv[1])
    file = None

    def publishing():
        with locks.holding([path, path + "2"]):
            locks.confirm([path])

    def flocking():
        fcntl.flock(file, fcntl.LOCK_EX)
        fcntl.flock(file, fcntl.LOCK_UN)

    def converting():
        for kind in fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_SH, fcntl.LOCK_UN:
            fcntl.lockf(file, kind)

    def check(place):
        global file
        os.close(file) if file else None
        locking.sweep(path)
        assert os.listdir() == ["f"], (place, os.listdir())
        for family in families:
            rival = locks.Lock(path, family)
            assert rival.acquire(wait=False), place
            rival.release()
        file = os.open(path, os.O_RDWR)

    for work, families in (publishing, ["publish"]), (flocking, ["flock"]), (converting, ["fcntl", "upgrade"]):
        check("the start")
        assert sweep(work, check, step) > 200
"""


@pytest.fixture(scope="module")
def redis():
    with redis_server() as server:
        yield server


@pytest.mark.parametrize("backend, step", [("files", 7), ("redis", 23)])
def test_an_exception_at_any_line_arrives_and_leaves_no_lock(mount, jobs, redis, backend, step):
    folder = mount("nolocks-37")
    (folder.backing / "f").touch()
    env = {"FSSHIM_LOCKS": redis.url if backend == "redis" else backend}
    done = jobs.run(SWEEP + textwrap.dedent(WORKS), step, cwd=folder.path, env=env, timeout=900)
    assert "LOST" not in done.stderr and "Exception ignored" not in done.stderr
    assert names_in(folder.backing) == ["f"]
    assert redis.ask("DBSIZE") == "0"


def test_a_time_out_arrives_in_the_middle_of_a_request_to_redis(mount, jobs):
    folder = mount("healthy")
    with redis_server() as server:
        env = {"FSSHIM_LOCKS": server.url + "?socket_timeout=60"}
        locker, rival = (Locker(jobs, folder.path / "f", env=env) for _ in range(2))
        assert locker.can_lock()
        server.process.send_signal(signal.SIGSTOP)
        resume = f"os.kill({server.process.pid}, signal.SIGCONT)"
        locker.do(f"signal.signal(signal.SIGALRM, lambda *_: exec('{resume}; raise TimeoutError(\"of the job\")'))")
        locker.ask("signal.setitimer(signal.ITIMER_REAL, 0.3); lock(file, EX)")
        assert locker.message == "of the job"
        assert rival.can_lock()
        assert "refused" not in locker.job.finish().stderr


def test_greenlets_do_not_switch_inside_a_lock_call(mount, jobs, redis, tmp_path):
    code = """
        from gevent import monkey; monkey.patch_all()
        import fcntl, gevent, os

        def count():
            for _ in range(5):
                with open("lock", "a") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    turns.append(1)
                    fcntl.flock(file, fcntl.LOCK_UN)
                gevent.sleep(0)

        turns = []
        gevent.joinall([gevent.spawn(count) for _ in range(4)], raise_error=True)
        held = open("lock", "a")
        fcntl.flock(held, fcntl.LOCK_EX)
        gevent.sleep(1)
        print(len(turns), len(os.listdir("/proc/self/fd")) < 20)
    """
    (tmp_path / "redis").symlink_to(next(interpreter("current").parents[1].glob("lib/*/site-packages/redis")))
    for mode in "files", redis.url:
        env = {"FSSHIM_LOCKS": mode, "FSSHIM_LEASE": 3, "FSSHIM_LOG": "quiet", "PYTHONPATH": tmp_path}
        done = jobs.run(code, cwd=mount("nolocks-37").path, python="extras", env=env)
        assert (done.stdout, done.stderr) == ("20 True\n", "")
    assert redis.ask("DBSIZE") == "0"


def test_a_failed_renewal_is_said_and_tried_again(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    holder = Locker(jobs, here.path / "f", host="a", env={"FSSHIM_LEASE": 6})
    holder.do("lock(file, EX)")
    (first,) = here.backing.glob(".fsshim-lock-*/v1.*")
    with here.fail(errno.EIO, kinds="mkdir") as fault:
        assert eventually(lambda: fault.fired)
    assert eventually(lambda: not first.exists())
    assert not Locker(jobs, there.path / "f", host="b").can_lock()
    said = holder.job.finish().stderr
    assert said.count("could not renew the lock") == 1 and "LOST" not in said


def test_forks_and_an_abrupt_exit_while_other_threads_lock(mount, jobs):
    code = """
        import fcntl, os, threading

        def cycle(name):
            with open(name, "a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                fcntl.flock(file, fcntl.LOCK_UN)

        def for_ever(name):
            while True:
                cycle(name)

        cycle("0")
        for name in "01":
            threading.Thread(target=for_ever, args=[name], daemon=True).start()
        for _ in range(10):
            if not os.fork():
                cycle("0")
                os._exit(0)
            assert os.wait()[1] == 0
        os._exit(0)
    """
    folder = mount("nolocks-37")
    assert "LOST" not in jobs.run(code, cwd=folder.path).stderr
    assert Locker(jobs, folder.path / "0").can_lock()

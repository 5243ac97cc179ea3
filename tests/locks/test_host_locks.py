"""The locks among one host's processes, on kernels with and without open-file-description locks."""

import os
import textwrap

import pytest

from support import Unavailable
from support.lockers import OLD_KERNEL, SWEEP

PRELUDE = """
import errno, os, sys, threading
from fsshim.filesystem import byte_locks, host
name, table = sys.argv[1], sys.argv[2:]

def refusal(call):
    try:
        call()
    except OSError as error:
        return error.errno
"""


@pytest.fixture(params=["shared", "private", "shared-old", "private-old"])
def run(request, jobs, tmp_path):
    is_old, is_private = request.param.endswith("old"), request.param.startswith("private")

    def run(code):
        start = OLD_KERNEL * is_old + SWEEP + PRELUDE + f"assert host.has_description_locks() != {is_old}\n"
        jobs.run(start + textwrap.dedent(code), tmp_path, *[tmp_path / "table"] * is_private, shim=False)
        assert set(os.listdir(tmp_path)) <= {"table"}

    return run


def test_sharing_converting_and_forking(run):
    run("""
        os.umask(0o177)
        first, second = host.HostLock(*table), host.HostLock(*table)
        assert not host.is_held(name, *table)
        assert first.acquire(name, shared=True) and second.acquire(name, shared=True)
        assert not first.acquire(name, wait=False)
        second.close()
        assert host.is_held(name, *table) and host.is_held_here(name), "a failed upgrade keeps the lock"
        assert first.acquire(name, wait=False) and not second.acquire(name, shared=True, wait=False)
        assert refusal(lambda: host.exclusive(name, *table, seconds=0.01)) == errno.EBUSY
        first.release(name)

        reading, writing = os.pipe()
        with host.exclusive(name, *table):
            assert refusal(lambda: host.exclusive(name, *table)) == errno.EDEADLK
            child = os.fork()
            if not child:
                os.read(reading, 1)
                os._exit(0)
            assert host.is_held(name, *table)
        assert not host.is_held(name, *table) and not host.is_held_here(name)
        os.write(writing, b"x")

        left = host.exclusive(name, *table)
        host.abandon_own()
        assert not host.is_held(name, *table)

        first.acquire(name)
        os.closerange(3, 100)
        own = [os.open(os.devnull, os.O_RDONLY) for _ in range(10)]
        first.close()
        del left
        assert all(map(os.fstat, own))
    """)


def test_threads_take_turns(run):
    run("""
        inside, overlaps = [], []

        def work():
            for _ in range(100):
                with host.exclusive(name, *table):
                    inside.append(1)
                    host.is_held(name + " other", *table)
                    overlaps.append(len(inside) > 1)
                    inside.pop()

        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert overlaps == [False] * 400
    """)


def test_an_exception_at_any_line_leaves_no_lock(run):
    run("""
        def work():
            with host.exclusive(name, *table):
                host.new_token()

        def check(place):
            assert not host.is_held(name, *table), place

        assert sweep(work, check) > 20
    """)


def test_a_program_that_locks_the_whole_table_is_waited_for_briefly(jobs, tmp_path):
    if os.geteuid():
        raise Unavailable("only root can give the job a /dev/zero of its own")
    own_device = f'mknod {tmp_path}/zero c 1 5 && mount --bind {tmp_path}/zero /dev/zero && exec "$@"'
    code = """
        import fcntl
        host._INTRUDER_SECONDS = 0.2
        assert host.has_description_locks()
        intruder = open("/dev/zero", "rb")
        fcntl.fcntl(intruder, 37, byte_locks.pack_request(fcntl.F_RDLCK, 0, 0))
        assert refusal(lambda: host.exclusive(name)) == errno.ENOLCK
        assert refusal(lambda: host.HostLock().acquire(name, wait=False)) == errno.ENOLCK
        intruder.close()
        host.exclusive(name).close()
    """
    prefix = ["unshare", "--mount", "sh", "-c", own_device, "sh"]
    done = jobs.run(PRELUDE + textwrap.dedent(code), tmp_path, prefix=prefix, shim=False)
    assert "/dev/zero is locked by another program" in done.stderr

"""Locks that the supervisor serves follow the kernel's rules, and exclude everybody that they should."""

import errno
import time

import pytest

from support import supervised
from support.supervised import PROGRAMS, UNPATCHED, Puppet
from support.trees import contents
from support.waiting import eventually

OPEN = "(f := os.open('file', os.O_RDWR | os.O_CREAT))"
BUSY = f"errno {errno.EAGAIN}"


@pytest.mark.parametrize("profile", ["nolocks-38", "s3"])
def test_random_lock_calls_give_what_the_kernel_gives(profile, mount, jobs, tmp_path):
    m = mount(profile)
    for folder in (tmp_path, m.backing):
        (folder / "locked").write_text("data")
    wanted = jobs.python(PROGRAMS / "random_locks.py", "400", shim=False, cwd=tmp_path).stdout
    assert wanted.count(BUSY) > 30
    assert supervised.run(jobs, *UNPATCHED, PROGRAMS / "random_locks.py", "400", cwd=m.path).stdout == wanted
    assert contents(m.backing) == {"locked": b"data"}


@pytest.mark.parametrize("profile", ["nolocks-38", "s3", "azureml", "nfs4"])
@pytest.mark.parametrize("other", ["native", "patched"])
def test_it_excludes_and_is_excluded_by_another_job(profile, other, mount, jobs):
    m = mount(profile)
    (m.backing / "file").write_text("data")
    ours, theirs = Puppet(jobs, cwd=m.path), Puppet(jobs, other, cwd=m.path)
    for puppet in (ours, theirs):
        puppet(OPEN)
    for call, some_bytes in (("fcntl.flock", ""), ("fcntl.lockf", ", 2, 1")):
        assert ours(f"{call}(f, fcntl.LOCK_EX{some_bytes})") is None
        assert theirs(f"{call}(f, fcntl.LOCK_SH | fcntl.LOCK_NB)") == BUSY
        theirs.job.send(f"{call}(f, fcntl.LOCK_SH)")
        ours(f"os.close(f), {OPEN}")
        assert theirs.answer() is None
        assert ours(f"{call}(f, fcntl.LOCK_EX | fcntl.LOCK_NB{some_bytes})") == BUSY
        assert ours(f"{call}(f, fcntl.LOCK_SH | fcntl.LOCK_NB{some_bytes})") is None
        for puppet in (ours, theirs):
            assert puppet(f"{call}(f, fcntl.LOCK_UN)") is None


def test_a_program_without_fsshim_is_still_excluded(mount, jobs):
    m = mount("sequential")
    (m.backing / "file").write_text("data")
    ours, plain = Puppet(jobs, cwd=m.path), Puppet(jobs, "plain", cwd=m.path)
    ours(f"{OPEN}, fcntl.flock(f, fcntl.LOCK_EX)")
    assert plain("fcntl.flock(f := os.open('file', 0), fcntl.LOCK_EX | fcntl.LOCK_NB)") == BUSY
    ours("fcntl.flock(f, fcntl.LOCK_UN)")
    assert plain("fcntl.flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)") is None
    assert ours("fcntl.flock(f, fcntl.LOCK_SH | fcntl.LOCK_NB)") == BUSY


@pytest.mark.parametrize("profile", ["nolocks-38", "s3"])
def test_a_shell_keeps_a_lock_that_its_child_took(profile, mount, jobs):
    script = """
        exec 9> lock; flock 9; sleep 0.2
        flock -n lock true || echo held
        flock -w 0.2 lock true || echo timed out
        exec 9>&-
        flock -n lock echo free
        exec 8< lock; flock 8; sleep 0.2; rm lock
        flock -n other echo unrelated
    """
    done = supervised.shell(jobs, script, cwd=mount(profile).path)
    assert done.stdout.splitlines() == ["held", "timed out", "free", "unrelated"]


@pytest.mark.parametrize("profile", ["nolocks-38", "s3"])
def test_holders_that_die_deadlock_or_are_interrupted(profile, mount, jobs):
    code = f"""
        import errno, fcntl, os, signal, time
        {OPEN}
        reading, writing = os.pipe()
        fcntl.lockf(f, fcntl.LOCK_EX, 1, 0)
        if not (child := os.fork()):
            fcntl.lockf(f, fcntl.LOCK_EX, 1, 1)
            os.write(writing, b".")
            while True:
                try:
                    fcntl.lockf(f, fcntl.LOCK_EX, 1, 0)
                except OSError:  # it came second, and was the one to be told of the deadlock
                    time.sleep(0.05)
        os.read(reading, 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        while True:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                fcntl.lockf(f, fcntl.LOCK_EX, 1, 1)
            except KeyboardInterrupt:
                time.sleep(0.2)
            except OSError as error:
                signal.setitimer(signal.ITIMER_REAL, 0)
                print(errno.errorcode[error.errno])
                break
        os.kill(child, signal.SIGKILL), os.wait()
        fcntl.lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    assert supervised.unpatched(jobs, code, cwd=mount(profile).path).stdout.startswith("EDEADL")


def test_a_waiter_that_gave_up_leaves_no_lock_behind(mount, jobs):
    m = mount("nolocks-38")
    holder, waiter = Puppet(jobs, "patched", cwd=m.path), Puppet(jobs, cwd=m.path)
    holder(f"{OPEN}, fcntl.flock(f, fcntl.LOCK_EX)")
    assert waiter("os.system('flock -w 0.5 file true')") == 256
    holder("fcntl.flock(f, fcntl.LOCK_UN)")
    time.sleep(0.3)
    assert eventually(lambda: holder("fcntl.flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)") is None)


@pytest.mark.parametrize("profile, kind", [("nolocks-38", "flock"), ("s3", "posix"), ("hdfs", "ofd"), ("s3", "shell")])
def test_two_hosts_lose_no_update(profile, kind, mount, jobs, tmp_path):
    m = mount(profile)
    (m.backing / "counter").write_text("       0")
    count = f"{supervised.static_client(tmp_path)} count counter {kind} 6"
    if kind == "shell":
        count = "for _ in 1 2 3 4 5 6; do flock lock sh -c 'n=$(cat counter); echo $((n + 1)) > counter'; done"
    script = f"({count}) & ({count}); wait $!"
    hosts = [
        supervised.start(jobs, "bash", "-ec", script, cwd=seen.path, host=host, env={"FSSHIM_LOCKS": "files"})
        for host, seen in (("a", m), ("b", mount(profile, backing=m.backing)))
    ]
    for job in hosts:
        job.finish(240)
    assert {name: int(data) for name, data in contents(m.backing).items() if name != "lock"} == {"counter": 24}


def test_a_lock_follows_a_python_file_that_moves_to_a_copy(mount, jobs):
    code = """
        import fcntl, subprocess, time
        with open("file", "wb", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(b"streamed"), file.seek(0), file.write(b"S")
            time.sleep(0.2)
            print(subprocess.call(["flock", "-n", "file", "true"]))
        print(subprocess.call(["flock", "-n", "file", "true"]))
    """
    m = mount("hdfs")
    assert supervised.run(jobs, "python", jobs.script(code), cwd=m.path).stdout == "1\n0\n"
    assert contents(m.backing) == {"file": b"Streamed"}

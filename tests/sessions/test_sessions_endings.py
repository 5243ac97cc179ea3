"""What a library has flushed or committed reaches the mount, whichever process is left to see to it."""

import signal
import sqlite3
from contextlib import closing, suppress

import h5py
import pytest

from support.circumstances import use_up_allowance
from support.databases import rows
from support.hdf5 import datasets, names
from support.trees import copies_in
from support.waiting import eventually


def is_stored(path, wanted):
    with suppress(OSError):
        return datasets(path) == wanted


@pytest.mark.parametrize("seconds", [60, 0])
def test_updates_in_turn_on_hdfs_with_its_late_sizes(mount, jobs, seconds):
    m = mount("hdfs-defaults", entry_timeout=seconds, attr_timeout=seconds)
    with closing(sqlite3.connect(m.backing / "db")) as database, database:
        database.execute("CREATE TABLE t (x)")
        database.executemany("INSERT INTO t VALUES (?)", zip(range(100)))
    code = """
        import sqlite3, sys
        import h5py

        database = sqlite3.connect("db")
        for name in sys.argv[1]:
            with h5py.File("file.h5", "a") as file:
                file[name] = len(file)
            with database:
                database.execute("INSERT INTO t SELECT count(*) FROM t")
    """
    for letters in "abc", "def":
        jobs.run(code, letters, cwd=m.path)
    assert names(m) == ["db", "file.h5"]
    assert rows(m.backing / "db") == list(range(106))
    assert datasets(m.backing / "file.h5") == dict(zip("abcdef", range(6)))


def test_a_daemon_publishes_the_file_that_its_parent_opened(mount, jobs):
    m = mount("hdfs")
    code = """
        import os, sys, time
        import h5py

        def daemonize(leave):
            parent = os.getpid()
            if os.fork():
                leave(0)
            while os.getppid() == parent:
                time.sleep(0.01)

        first, second = h5py.File("closed", "w"), h5py.File("left open", "w")
        for file in first, second:
            file["parent"] = 1
            file.flush()
        daemonize(sys.exit)
        daemonize(os._exit)
        first["daemon"] = second["daemon"] = 2
        first.close()
        print("closed")
    """
    job = jobs.start(code, cwd=m.path)
    job.expect("closed")
    assert datasets(m.backing / "closed") == {"parent": 1, "daemon": 2}
    assert eventually(lambda: is_stored(m.backing / "left open", {"parent": 1, "daemon": 2}))
    assert eventually(lambda: not copies_in(jobs.scratch))


@pytest.mark.parametrize("profile", ["hdfs", "s3"])
def test_idle_workers_do_not_hold_up_or_undo_a_save(mount, jobs, profile):
    m = mount(profile)
    code = """
        import multiprocessing, os, sys
        import h5py

        file = h5py.File("temporary", "w")
        pool = multiprocessing.get_context("fork").Pool(1)
        file["first"] = 1
        file.close()
        os.replace("temporary", "file.h5")
        assert list(h5py.File(sys.argv[1])) == ["first"]
        with h5py.File("file.h5", "a") as again:
            again["second"] = 2
        pool.close()
        pool.join()
    """
    assert "conflict" not in jobs.run(code, m.backing / "file.h5", cwd=m.path).stderr
    assert eventually(lambda: not copies_in(jobs.scratch))
    assert names(m) == ["file.h5"]
    assert datasets(m.backing / "file.h5") == {"first": 1, "second": 2}


def test_deferred_flushes_and_commits_survive_sigterm(mount, jobs):
    m = mount("hdfs")
    with h5py.File(m.backing / "file.h5", "w") as file:
        file["step"] = 0
    code = """
        import os, signal, sqlite3
        import h5py

        file, database = h5py.File("file.h5", "r+"), sqlite3.connect("db", isolation_level=None)
        database.execute("CREATE TABLE t (x)")
        print("open")
        input()
        for step in range(20):
            database.execute("INSERT INTO t VALUES (?)", [step])
            file["step"][()] = step
            file.flush()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    job = jobs.start(code, cwd=m.path)
    job.expect("open")
    use_up_allowance(m, job)
    assert job.finish(check=False).returncode == -signal.SIGTERM
    rows(m.backing / "db", wait_for=list(range(20)))
    assert eventually(lambda: is_stored(m.backing / "file.h5", {"step": 19}))

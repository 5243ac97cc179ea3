"""Several processes and hosts on one SQLite database, and processes that are killed."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from support.databases import rows

# Runs each line of its input, and prints the rows or the error.
SHELL = """
    import sqlite3, sys
    db = sqlite3.connect(sys.argv[1], timeout=float(sys.argv[2]), isolation_level=None)
    cursor = db.cursor()
    for line in sys.stdin:
        try:
            print("answer", cursor.execute(line).fetchone())
        except sqlite3.Error as error:
            print("answer", repr(error))
"""
COUNT = """
    import sqlite3, sys
    db = sqlite3.connect(sys.argv[1], timeout=100, isolation_level=None)
    print("connected"), input()
    for _ in range(10):
        db.execute("BEGIN IMMEDIATE")
        ((count,),) = db.execute("SELECT count(*) FROM t")
        db.execute("INSERT INTO t (x) VALUES (?)", [count])
        db.execute("COMMIT")
"""
LOCKED = "OperationalError('database is locked')"
# More than the cache holds, so that it reaches the file before any commit.
SPILL = "UPDATE t SET x = -1, padding = zeroblob(4000000)"


def create(path, journal="delete", values=()):
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(f"PRAGMA journal_mode={journal}; CREATE TABLE t (x, padding)")
        db.executemany("INSERT INTO t (x) VALUES (?)", [[value] for value in values])


def ask(job, *statements):
    for statement in statements:
        job.send(statement)
        answer = job.expect("answer").partition(" ")[2]
    return answer


@pytest.mark.parametrize(("profile", "journal"), [("nolocks-37", "delete"), ("s3", "wal")])
def test_a_second_writer_waits_or_is_refused_and_an_idle_one_is_no_obstacle(jobs, mount, profile, journal):
    m = mount(profile)
    create(m.backing / "a.db", journal, [1, 2, 3])
    first, patient, hasty = (jobs.start(SHELL, m.path / "a.db", timeout) for timeout in (100, 100, 0.1))
    assert ask(first, "BEGIN", "INSERT INTO t (x) VALUES (4)") == "None"
    assert ask(hasty, "INSERT INTO t (x) VALUES (0)") == LOCKED
    assert ask(hasty, "SELECT x FROM t ORDER BY x DESC") == "(3,)"
    assert ask(hasty, "PRAGMA foreign_keys=ON") == "None" and ask(hasty, "PRAGMA user_version") == "(0,)"
    patient.send("INSERT INTO t (x) SELECT max(x) + 1 FROM t")
    ask(first, "COMMIT")
    assert patient.expect("answer") == "answer None"
    assert ask(first, "INSERT INTO t (x) SELECT max(x) + 1 FROM t") == "None"
    first.finish()
    assert ask(hasty, "SELECT x FROM t ORDER BY x DESC") == "(6,)"
    patient.finish(), hasty.finish()
    assert [path.name for path in m.backing.iterdir()] == ["a.db"]
    assert rows(m.backing / "a.db") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("profile", "locks", "journal"),
    [("nolocks-37", "auto", "wal"), ("hdfs", "files", "delete")],
)
def test_workers_on_two_hosts_lose_no_commit(jobs, mount, profile, locks, journal):
    first = mount(profile)
    hosts = {"one": first, "two": mount(profile, backing=first.backing)}
    create(first.backing / "a.db", journal)
    env = {"FSSHIM_LOCKS": locks}
    workers = [jobs.start(COUNT, m.path / "a.db", host=name, env=env) for name, m in hosts.items() for _ in "ab"]
    for worker in workers:
        worker.expect("connected")
    for worker in workers:
        worker.send()
    for worker in workers:
        worker.finish()
    assert rows(first.backing / "a.db") == list(range(40))


def test_hosts_that_no_lock_joins_keep_both_versions(jobs, mount):
    first = mount("hdfs")
    second = mount("hdfs", backing=first.backing)
    create(first.backing / "a.db")
    one = jobs.start(SHELL, first.path / "a.db", 0, host="one")
    two = jobs.start(SHELL, second.path / "a.db", 0, host="two")
    ask(one, "BEGIN", "INSERT INTO t (x) VALUES (1)")
    ask(two, "INSERT INTO t (x) VALUES (2)")
    two.finish()
    assert "a.db.conflict-" in ask(one, "COMMIT")
    one.finish()
    assert [rows(path) for path in sorted(first.backing.iterdir())] == [[2], [1]]


@pytest.mark.parametrize("profile, subtype", [("gcsfuse", "gcsfuse"), ("azureml", None)])
def test_with_host_only_locks_one_host_at_a_time_works_in_place(jobs, mount, profile, subtype):
    first = mount(profile, subtype=subtype)
    second = mount(profile, subtype=subtype, backing=first.backing)
    create(first.backing / "a.db")
    native = [jobs.start(SHELL, m.path / "a.db", 0, shim=False) for m in (first, second)]
    assert [ask(job, "BEGIN EXCLUSIVE") for job in native] == ["None", "None"]
    for job in native:
        job.finish()

    writer, reader = (jobs.start(SHELL, first.path / "a.db", 100, host="one") for _ in "ab")
    ask(writer, "PRAGMA journal_mode=WAL", "INSERT INTO t (x) VALUES (1)")
    assert ask(reader, "SELECT x FROM t") == "(1,)"
    assert (first.backing / "a.db-wal").exists()
    writer.finish()
    assert "database is locked" in jobs.run(SHELL, second.path / "a.db", 0.1, host="two", check=False).stderr
    patient = jobs.start(SHELL, second.path / "a.db", 100, host="two")
    reader.finish()
    assert ask(patient, "INSERT INTO t (x) SELECT x + 1 FROM t") == "None"
    patient.finish()
    assert [path.name for path in first.backing.iterdir()] == ["a.db"]
    assert rows(first.backing / "a.db") == [1, 2]


@pytest.mark.parametrize(("profile", "journal"), [("nolocks-37", "wal"), ("s3", "delete")])
def test_a_kill_leaves_it_neither_damaged_nor_locked(jobs, mount, profile, journal):
    m = mount(profile)
    create(m.backing / "a.db", journal)
    code = f"""
        import os, sqlite3, sys
        db = sqlite3.connect(sys.argv[1], isolation_level=None)
        for number in range(200):
            db.execute("INSERT INTO t (x) VALUES (?)", [number])
        db.execute("BEGIN")
        db.execute("{SPILL} WHERE x < 2")
        os.kill(os.getpid(), 9)
    """
    next_job = jobs.start(SHELL, m.path / "a.db", 0)
    assert ask(next_job, "SELECT count(*) FROM t") == "(0,)"
    assert jobs.run(code, m.path / "a.db", check=False).returncode == -9
    assert ask(next_job, "SELECT count(*) FROM t") == "(200,)"
    assert ask(next_job, "INSERT INTO t (x) SELECT count(*) FROM t") == "None"
    next_job.finish()
    assert rows(m.backing / "a.db") == list(range(201))
    assert not list(jobs.scratch.rglob("sqlite-replica*"))


@pytest.mark.parametrize("by", ["parent", "command"])
def test_a_killed_workers_last_commits_are_published(jobs, mount, by):
    m = mount("hdfs")
    create(m.backing / "a.db", "wal")
    worker = """
        import os, sqlite3, sys
        db = sqlite3.connect(sys.argv[1], isolation_level=None)
        for number in range(500):
            db.execute("INSERT INTO t (x) VALUES (?)", [number])
        os.kill(os.getpid(), 15)
    """
    if by == "parent":
        parent = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])"
        jobs.run(parent, jobs.script(worker), m.path / "a.db")
    else:
        jobs.run(worker, m.path / "a.db", check=False)
        jobs.cli("recover")
    assert rows(m.backing / "a.db") == list(range(500))


@pytest.mark.parametrize("profile", ["hdfs", "s3"])
def test_a_kill_at_any_step_of_publishing_leaves_a_whole_version_on_the_mount(jobs, mount, profile):
    m = mount(profile)
    write = """
        import sqlite3, sys
        db = sqlite3.connect(sys.argv[1])
        db.execute("INSERT INTO t (x) VALUES (2)")
        print("ready"), input()
        db.commit()
    """
    for step in range(1, 100, 3):
        create(m.backing / f"{step}.db", values=[1])
        job = jobs.start(write, m.path / f"{step}.db")
        job.expect("ready")
        with m.kill(job, at=step) as fault:
            job.send()
            job.wait()
            if not fault.fired:
                break
        shutil.rmtree(next(jobs.scratch.glob("*/copies")))
        next_job = jobs.start(SHELL, m.path / f"{step}.db", 100)
        assert ask(next_job, "INSERT INTO t (x) VALUES (3)") == "None"
        next_job.finish()
        assert rows(m.backing / f"{step}.db") in ([1, 3], [1, 2, 3])
    assert 5 < step < 99


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_journal_that_another_program_left_is_honoured(jobs, mount, journal):
    m = mount("hdfs")
    create(m.backing / "a.db", journal, [1])
    other = jobs.start(SHELL, m.backing / "a.db", 0, shim=False)
    ask(other, "INSERT INTO t (x) VALUES (2)", "BEGIN", SPILL)
    other.kill(), other.wait()
    assert (m.backing / ("a.db-wal" if journal == "wal" else "a.db-journal")).stat().st_size
    job = jobs.start(SHELL, m.path / "a.db", 0)
    assert ask(job, "SELECT sum(x) FROM t") == "(3,)"
    ask(job, "INSERT INTO t (x) VALUES (3)")
    job.finish()
    assert [path.name for path in m.backing.iterdir()] == ["a.db"]
    assert rows(m.backing / "a.db") == [1, 2, 3]


def test_a_writer_that_lost_its_lease_does_not_roll_back_over_the_next_one(jobs, mount):
    first = mount("azureml")
    second = mount("azureml", backing=first.backing)
    create(first.backing / "a.db", values=[1, 2])
    stopped = jobs.start(SHELL, first.path / "a.db", 100, host="a", env={"FSSHIM_LEASE": 2})
    assert ask(stopped, "BEGIN", SPILL) == "None"
    stopped.send_signal(signal.SIGSTOP)
    heir = jobs.start(SHELL, second.path / "a.db", 100, host="b")
    assert ask(heir, "UPDATE t SET x = 10 * x") == "None"
    heir.finish()
    stopped.send_signal(signal.SIGCONT)
    assert "lost its lock" in ask(stopped, "COMMIT")
    stopped.finish(check=False)
    assert rows(first.backing / "a.db") == [10, 20]


@pytest.mark.parametrize(
    "statement",
    [
        "memory = sqlite3.connect(':memory:'); db.backup(memory); memory.executescript(INSERT); memory.backup(db)",
        "db.execute(INSERT); db.isolation_level = None",
    ],
)
def test_a_commit_that_passes_the_connection_by_is_published(statement, jobs, mount):
    m = mount("s3")
    create(m.backing / "a.db")
    code = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); INSERT = 'INSERT INTO t (x) VALUES (1)'\n"
    jobs.start(f"{code}{statement}; input()", m.path / "a.db")
    assert rows(m.backing / "a.db", wait_for=[1]) == [1]

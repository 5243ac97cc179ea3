"""One process and its SQLite databases."""

import errno
import sqlite3
from contextlib import closing

import pytest

from support.databases import rows

CREATE = """
    import sqlite3, sys
    for journal in sys.argv[2:]:
        for number in (1, 2):
            db = sqlite3.connect(f"{sys.argv[1]}/{journal}.db")
            assert db.execute(f"PRAGMA journal_mode={journal}").fetchall() == [(journal,)]
            db.execute("CREATE TABLE IF NOT EXISTS t (x)")
            with db:
                db.execute("INSERT INTO t VALUES (?)", [number])
            db.close()
"""
BROKEN = "hdfs nolocks-37 s3 s3-nodelete databricks alluxio no-metadata rclone".split()


@pytest.mark.parametrize("profile", BROKEN)
def test_a_database_is_created_and_reopened(jobs, mount, profile):
    m = mount(profile)
    (m.path / "native").mkdir()
    assert "sqlite3." in jobs.run(CREATE, m.path / "native", "delete", shim=False, check=False).stderr
    (m.path / "new").mkdir()
    done = jobs.run(CREATE, m.path / "new", "delete", "wal", python="old" if profile == "hdfs" else "current")
    assert done.stderr.count("SQLite works on a local copy") == 1
    assert not list(jobs.scratch.rglob("sqlite-replica*"))
    if profile != "s3-nodelete":
        assert sorted(path.name for path in (m.backing / "new").iterdir()) == ["delete.db", "wal.db"]
    assert rows(m.backing / "new/delete.db") == rows(m.backing / "new/wal.db") == [1, 2]


@pytest.mark.parametrize("profile", ["healthy", "nfs4"])
def test_nothing_changes_where_sqlite_works(jobs, mount, profile):
    m = mount(profile)
    done = jobs.run(CREATE + "    assert type(db) is sqlite3.Connection", m.path, "delete", "wal")
    assert done.stderr == ""
    assert rows(m.backing / "delete.db") == rows(m.backing / "wal.db") == [1, 2]


def test_a_database_that_is_deleted_during_a_transaction_can_be_closed(jobs, mount):
    code = """
        import os, sqlite3
        database = sqlite3.connect("db")
        database.execute("CREATE TABLE t (x)")
        database.execute("INSERT INTO t VALUES (1)")
        os.remove("db")
        database.rollback()
        database.close()
    """
    m = mount("hdfs")
    jobs.run(code, cwd=m.path, timeout=20)
    assert list(m.backing.iterdir()) == []


@pytest.mark.parametrize("python", ["old", "current", "detectron2"])
def test_connections_of_one_process_behave_as_on_a_disk(jobs, mount, tmp_path, python):
    code = """
        import os, sqlite3, sys, threading
        os.chdir(sys.argv[1])

        def show(call):
            try:
                print(list(call() or ()))
            except sqlite3.Error as error:
                print(repr(error))

        for journal in ("delete", "wal"):
            a, b = (sqlite3.connect(journal, timeout=0) for _ in "ab")
            show(lambda: a.execute(f"PRAGMA journal_mode={journal}"))
            a.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1), (2), (3)")
            a.execute("INSERT INTO t VALUES (4)")
            show(lambda: b.execute("SELECT x FROM t"))
            show(lambda: b.execute("INSERT INTO t VALUES (0)"))
            b.rollback()
            reading = b.execute("SELECT x FROM t")
            show(a.commit)
            show(lambda: reading)
            show(a.commit)

            def insert(first):
                db = sqlite3.connect(journal, timeout=100, isolation_level=None)
                for number in range(first, first + 10):
                    db.execute("INSERT INTO t VALUES (?)", [number])

            threads = [threading.Thread(target=insert, args=[first]) for first in (5, 15, 25)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            show(lambda: b.execute("SELECT count(*) FROM t"))
            a.execute("INSERT INTO t VALUES (0)")
            a.close(), a.close()
            show(lambda: a.execute("SELECT 1"))
            show(lambda: b.execute("nonsense"))
            with sqlite3.connect(":memory:") as memory:
                b.backup(memory)
                memory.backup(sqlite3.connect(f"{journal}-backup"))
        with open("text", "w") as file:
            file.write("not a database " * 100)
        show(lambda: sqlite3.connect("text").execute("CREATE TABLE t (x)"))
        for name in ("missing/db", ".", "file:missing?mode=rw", "file:missing?mode=ro", "file:wal?mode=nonsense"):
            show(lambda: sqlite3.connect(name, uri=True))
        show(lambda: sqlite3.connect("file:wal?mode=ro", uri=True).execute("DELETE FROM t"))
        os.remove("wal-backup")
        show(lambda: sqlite3.connect("wal-backup").execute("SELECT x FROM t"))
    """
    m = mount("hdfs", locks=errno.ENOLCK)
    assert jobs.run(code, m.path, python=python).stdout == jobs.run(code, tmp_path, python=python, shim=False).stdout
    for name in ("delete", "wal", "delete-backup"):
        assert rows(m.backing / name) == list(range(1, 35))


def test_names_and_arguments_as_people_write_them(jobs, mount):
    m = mount("nolocks-37")
    code = """
        from sqlite3.dbapi2 import connect
        import fsshim, functools, os, pathlib, sqlite3, sys
        fsshim.install()
        os.chdir(sys.argv[1])
        os.symlink("real.db", "link.db")

        class Rows(sqlite3.Cursor):
            def execute(self, sql):
                return super().execute(sql.replace("?", "1"))

        class Prepared(sqlite3.Connection):
            def __init__(self, *args, table="t", **options):
                super().__init__(*args, **options)
                self.execute(f"CREATE TABLE {table} (x)")

        connections = [
            connect("what? #é 100%.db"),
            connect(b"bytes.db"),
            connect(database=pathlib.Path("link.db")),
            connect("file:relative%3F.db?cache=shared#fragment", uri=True),
            connect(f"file://localhost{sys.argv[1]}/absolute.db?mode=rwc", 1, 0, "", True, sqlite3.Connection, 9, True),
            connect("factory.db", factory=Prepared),
            connect("partial.db", factory=functools.partial(Prepared, table="other")),
            connect("file:memory.db?mode=memory", uri=True),
        ]
        assert isinstance(connections[5], Prepared) and connections[6].execute("SELECT * FROM other")
        os.chdir("/")
        for db in connections:
            db.execute("CREATE TABLE IF NOT EXISTS t (x)")
            assert isinstance(db.cursor(Rows).execute("INSERT INTO t VALUES (?)"), Rows)
            db.commit()
    """
    jobs.run(code, m.path, shim=False)
    names = ["absolute.db", "bytes.db", "factory.db", "link.db", "partial.db", "real.db", "relative?.db"]
    assert sorted(path.name for path in m.backing.iterdir()) == [*names, "what? #é 100%.db"]
    assert all(rows(path) == [1] for path in m.backing.iterdir())


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_commits_arrive_while_the_connection_stays_busy(jobs, mount, journal):
    m = mount("hdfs")
    code = """
        import sqlite3, subprocess, sys
        db = sqlite3.connect(sys.argv[1])
        db.execute(f"PRAGMA journal_mode={sys.argv[2]}")
        db.execute("PRAGMA synchronous=OFF")
        db.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (0), (1), (2)")
        unfinished = db.execute("SELECT x FROM t")
        for number in range(3, 2000):
            with db:
                db.execute("INSERT INTO t VALUES (?)", [number])
        db.execute("INSERT INTO t VALUES (-1)")
        print("waiting"), input()
        db.rollback()
        with db:
            db.execute("INSERT INTO t VALUES (2000)")
        subprocess.run(["cp", sys.argv[1], "copy.db"], check=True)
    """
    job = jobs.start(code, m.path / "a.db", journal)
    job.expect("waiting")
    rows(m.backing / "a.db", wait_for=list(range(2000)))
    assert m.bytes_written < 500 * (m.backing / "a.db").stat().st_size
    job.send()
    job.finish()
    assert rows(jobs.cwd / "copy.db") == list(range(2001))


def test_a_failed_publish_is_an_error_and_loses_nothing(jobs, mount):
    m = mount("hdfs")
    code = """
        import sqlite3, sys
        db = sqlite3.connect(sys.argv[1])
        db.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1)")
        db.close()
        db = sqlite3.connect(sys.argv[1])
        db.execute("INSERT INTO t VALUES (2)")
        print("ready"), input()
        try:
            db.commit()
        finally:
            db.close()
    """
    job = jobs.start(code, m.path / "a.db")
    job.expect("ready")
    with m.fail(errno.ENOSPC, repeat=True, kinds="write"):
        job.send()
        done = job.finish(check=False)
        jobs.kill_everything(job)
    assert done.returncode and "sqlite3.OperationalError: disk I/O error: [Errno 28]" in done.stderr
    assert rows(m.backing / "a.db") == [1]
    assert f"{m.path}/a.db: finished" in jobs.cli("recover").stdout
    assert rows(m.backing / "a.db") == [1, 2]


def test_a_large_database_is_read_in_place(jobs, mount):
    m = mount("nolocks-37")
    with closing(sqlite3.connect(m.backing / "a.db")) as db:
        db.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1); CREATE TABLE big AS SELECT zeroblob(70000000)")
    code = """
        import sqlite3, sys
        print(sqlite3.connect(f"file:{sys.argv[1]}?mode=ro", uri=True).execute("SELECT x FROM t").fetchall())
    """
    assert jobs.run(code, m.path / "a.db", shim=False, check=False).returncode
    assert jobs.run(code, m.path / "a.db").stdout == "[(1,)]\n"
    assert m.bytes_read < 8 << 20


def test_a_forked_child_leaves_its_parents_connection_alone(jobs, mount):
    m = mount("hdfs")
    code = """
        import os, sqlite3, sys
        db = sqlite3.connect(sys.argv[1], isolation_level=None)
        db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (x); INSERT INTO t VALUES (1)")
        if not os.fork():
            print(db.execute("SELECT x FROM t").fetchall())
            try:
                db.execute("INSERT INTO t VALUES (0)")
            except sqlite3.OperationalError as error:
                print(error)
            sqlite3.connect(sys.argv[1], isolation_level=None).execute("INSERT INTO t VALUES (2)")
            del db
            sys.exit()
        assert os.wait()[1] == 0
        db.execute("INSERT INTO t SELECT max(x) + 1 FROM t")
    """
    done = jobs.run(code, m.path / "a.db")
    assert "[(1,)]" in done.stdout and "came through fork" in done.stdout
    assert rows(m.backing / "a.db") == [1, 2, 3]


def test_cpythons_own_tests_lose_nothing_on_a_disk(jobs):
    code = """
        import unittest
        suite = unittest.defaultTestLoader.loadTestsFromName("test.test_sqlite3")
        result = unittest.TestResult()
        suite.run(result)
        print(result.testsRun, sorted(test.id() for test, _ in result.failures + result.errors + result.skipped))
    """
    with_fsshim, without = (jobs.start(code, shim=shim).finish().stdout.splitlines()[-1] for shim in (True, False))
    assert with_fsshim == without and int(without.split()[0]) > 300

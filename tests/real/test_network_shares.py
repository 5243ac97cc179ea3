"""The kernel's NFS and SMB clients, with their default options."""

import json
import sqlite3
from contextlib import closing

import pytest

from support.clients import SHARES
from support.real_jobs import HELD, PATIENCE, litter, lock_trial, run_cases

pytestmark = pytest.mark.timeout(2 * PATIENCE)


@pytest.mark.parametrize("kind", SHARES)
def test_everyday_jobs(real, jobs, kind):
    run_cases(jobs, "everyday_jobs.py", [real(kind)])


@pytest.mark.parametrize("kind", SHARES)
def test_locks_exclude_another_host(real, kind):
    status, verdicts = lock_trial(real(kind))
    assert (status, verdicts["fsshim flock"], verdicts["fsshim fcntl"]) == (0, HELD, HELD)
    assert verdicts["kernel flock"].startswith("OVERLAPPED") == (kind == "nfs3")


@pytest.mark.parametrize("kind", SHARES)
def test_the_probe_answers_every_question_and_leaves_nothing(real, kind):
    share = real(kind)
    found = json.loads(share.jobs.cli("probe", "--json", share.path).stdout)["capabilities"]
    assert {name: answer["detail"] for name, answer in found.items() if answer["supported"] is None} == {}
    assert found["fcntl"]["supported"] and found["random-write"]["supported"]
    assert found["flock-any-mode"]["supported"] == (kind != "nfs4")
    assert list(share.stored().iterdir()) == []


def test_smb_stores_a_sqlite_database(real):
    code = """
        import sqlite3, sys

        database = sqlite3.connect(sys.argv[1], timeout=1)
        database.execute("create table rows (value)")
        database.execute("insert into rows values (7)")
        database.commit()
        database.close()
    """
    share = real("smb")
    assert "database is locked" in share.jobs.run(code, share.path / "plain", shim=False, check=False).stderr
    share.jobs.run(code, share.path / "shim")
    stored = share.stored()
    with closing(sqlite3.connect(stored / "shim")) as database:
        assert database.execute("select * from rows").fetchall() == [(7,)]
    assert litter(stored) == []


def test_a_contended_flock_on_smb_would_block(real):
    code = """
        import fcntl, sys

        with open(sys.argv[1], "a") as holder:
            fcntl.flock(holder, fcntl.LOCK_EX)
            for path in sys.argv[1:]:
                try:
                    fcntl.flock(open(path, "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    print(type(error).__name__)
    """
    share = real("smb")
    paths = share.path / "file", share.other / "file"
    assert "PermissionError" in share.jobs.run(code, *paths, shim=False).stdout
    assert share.jobs.run(code, *paths).stdout.split() == ["BlockingIOError"] * 2


def test_the_holder_of_a_flock_on_smb_appends_through_a_second_open(real):
    code = """
        import fcntl, sys

        with open(sys.argv[1], "a") as holder:
            fcntl.flock(holder, fcntl.LOCK_EX)
            with open(sys.argv[1], "a") as file:
                file.write("row")
    """
    share = real("smb")
    assert "PermissionError" in share.jobs.run(code, share.path / "plain", shim=False, check=False).stderr
    share.jobs.run(code, share.path / "shim")
    stored = share.stored()
    assert (stored / "shim").read_text() == "row"
    assert litter(stored) == []

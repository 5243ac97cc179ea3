"""Copies and the world around them: a small scratch, a file that goes, another store, a job that has moved on."""

import shutil

import pytest

from support.circumstances import SMALL_SCRATCH
from support.lockers import two_hosts
from support.logs import APPEND, WITHOUT_KEEPER, rows
from support.mounts import mounted
from support.trees import contents, copies_in
from support.waiting import eventually

# Written past Python, so that the rows are in scratch alone.
KILLED = WITHOUT_KEEPER + (
    "import os, posix, sys; os.chdir(sys.argv[1]); log = open('log', 'a')\n"
    "posix.write(log.fileno(), b'1\\n2\\n'); os.abort()"
)


def test_closed_logs_give_up_their_room(mount, jobs):
    m = mount("s3")
    for number in range(12):
        (m.backing / str(number)).write_bytes(b"old")
    code = """
    for number in range(12):
        with open(str(number), "ab") as log:
            log.write(bytes(900_000 if number < 11 else 3_300_000))
    """
    jobs.run(code, cwd=m.path, prefix=SMALL_SCRATCH)
    assert sorted(map(len, contents(m.backing).values())) == [900_003] * 11 + [3_300_003]


@pytest.mark.parametrize("mode", ["a", "r+"])
def test_publishing_needs_no_room_in_scratch(mode, mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    code = f"""
    import contextlib, os
    log = open("log", {mode!r})
    log.seek(0, 2); log.write("new\\n"); log.flush()
    with open(os.environ["FSSHIM_SCRATCH"] + "/filler", "wb", 0) as filler, contextlib.suppress(OSError):
        while True:
            filler.write(bytes(4096))
    log.close()
    """
    jobs.run(code, cwd=m.path, prefix=SMALL_SCRATCH)
    assert contents(m.backing) == {"log": b"old\nnew\n"}


@pytest.mark.parametrize("mode", ["a", "r+"])
@pytest.mark.parametrize("deleted", ["run/log", "run"])
def test_a_file_that_another_program_deletes_stays_deleted(mode, deleted, mount, jobs):
    m = mount("databricks")
    (m.backing / "run").mkdir()
    (m.backing / "run/log").write_text("old\n")
    job = jobs.start(
        f"log = open('run/log', {mode!r}); print('open'); input(); log.write('new'); log.close()", cwd=m.path
    )
    job.expect("open")
    (m.path / "run/log").unlink() if deleted == "run/log" else shutil.rmtree(m.path / "run")
    job.send()
    assert "deleted or moved" in job.finish().stderr
    assert "deleted or moved" in jobs.cli("recover", check=False).stdout
    assert not (m.backing / deleted).exists()
    assert [b"new" in copy.read_bytes() for copy in copies_in(jobs.scratch)] == [True]


def test_rows_follow_a_log_that_another_program_rotates(mount, jobs):
    m = mount("databricks")
    (m.backing / "log").write_text("old\n")
    job = jobs.start("log = open('log', 'a'); print('open'); input(); log.write('new'); log.close()", cwd=m.path)
    job.expect("open")
    (m.path / "log").rename(m.path / "log.1")
    job.send()
    job.finish()
    assert contents(m.backing) == {"log.1": b"old\nnew"}


@pytest.mark.parametrize("there", [{}, {"log": b""}, {"log": b"another job's rows\n"}])
def test_rows_never_go_into_another_store_at_the_same_path(there, jobs, tmp_path):
    own, other, point = tmp_path / "own", tmp_path / "other", tmp_path / "mount"
    with mounted("s3", own, point) as m:
        (own / "log").write_text("old\n")
        jobs.run(KILLED, point, check=False)
    with mounted("s3", other, point) as m:
        for name, data in there.items():
            (other / name).write_bytes(data)
        assert jobs.cli("recover", check=False).returncode
        assert contents(m.backing) == there
    with mounted("s3", own, point) as m:
        jobs.cli("recover")
        assert rows(m) == ["old", "1", "2"]


def test_a_late_recovery_puts_rows_before_those_of_the_requeued_job(mount, jobs):
    first, second = two_hosts(mount, "s3")
    (first.backing / "log").write_text("old\n")
    jobs.run(KILLED, first.path, host="a", check=False)
    code = """
    with open("log", "a") as log:
        log.write("3\\n"); log.flush(); os.fsync(log)
        print("on"); input()
        log.write("4")
    """
    requeued = jobs.start(APPEND + code, second.path, host="b")
    requeued.expect("on")
    jobs.cli("recover", host="a")
    assert eventually(lambda: rows(first) == ["old", "1", "2", "3"])
    requeued.send()
    requeued.finish()
    assert contents(first.backing) == {"log": b"old\n1\n2\n3\n4"}


def test_two_hosts_that_append_in_a_loop_lose_no_row(mount, jobs):
    first, second = two_hosts(mount, "databricks")
    code = APPEND + "    for row in range(54): append(f'{sys.argv[2]}{row}')"
    for job in [jobs.start(code, m.path, host, host=host) for m, host in ((first, "a"), (second, "b"))]:
        job.finish()
    assert sorted(rows(first)) == sorted(f"{host}{row}" for host in "ab" for row in range(54))

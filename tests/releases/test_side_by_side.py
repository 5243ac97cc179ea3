"""During an upgrade two releases run at once. They exclude each other, and lose none of each other's data."""

import itertools
from contextlib import nullcontext

import pytest

from support import databases
from support.lockers import Locker, two_hosts
from support.redis_server import redis_server
from support.trees import contents, copies_in
from support.waiting import eventually


@pytest.mark.parametrize("family", ["flock", "lockf"])
@pytest.mark.parametrize(
    "mode, hosts", [("files", "ab"), ("files", "aa"), ("local", "aa"), ("auto", "aa"), ("redis", "ab")]
)
def test_a_lock_of_either_release_excludes_the_other(mount, jobs, earlier, mode, hosts, family):
    here, there = two_hosts(mount, "gcsfuse", subtype="gcsfuse") if mode == "redis" else two_hosts(mount, "nolocks-38")
    there = here if hosts == "aa" else there
    with redis_server() if mode == "redis" else nullcontext() as server:
        env = {"FSSHIM_LOCKS": server.url if server else mode}
        old = Locker(jobs, here.path / "é f", family, host=hosts[0], env={**env, **earlier})
        new = Locker(jobs, there.path / "é f", family, host=hosts[1], env=env)
        for holder, rival in itertools.permutations([old, new]):
            holder.do("lock(file, SH)")
            assert rival.can_lock("SH") and not rival.can_lock("EX")
            holder.do("lock(file, EX)")
            assert not rival.can_lock("SH") and not rival.can_lock("EX")
            rival.begin("lock(file, EX)")
            holder.do("lock(file, UN)")
            assert rival.result() == "ok"
            assert not holder.can_lock("SH")
            rival.do("lock(file, UN)")


@pytest.mark.parametrize("holds", ["earlier", "main"])
def test_an_open_hdf5_file_keeps_the_other_release_out(mount, jobs, earlier, holds):
    m = mount("hdfs", locks=38)
    holder_env, rival_env = (earlier, {}) if holds == "earlier" else ({}, earlier)
    code = "import h5py; file = h5py.File('model.h5', 'a'); print('open'); input(); file.close()"
    holder = jobs.start(code, cwd=m.path, env=holder_env)
    holder.expect("open")
    assert "unable to lock file" in jobs.run(code, cwd=m.path, env=rival_env, check=False).stderr
    holder.send()
    holder.finish()


WRITER = """
    import sqlite3, sys

    name, offset = sys.argv[1], int(sys.argv[2])
    held = open("held", "a")
    database = sqlite3.connect("db", isolation_level=None, timeout=100)
    database.execute("CREATE TABLE IF NOT EXISTS t (x)")
    print("ready")
    input()
    for row in range(15):
        print(f"{name}{row}", file=held, flush=True)
        with open("reopened", "a") as log:
            log.write(f"{name}{row}\\n")
        database.execute("INSERT INTO t VALUES (?)", [offset + row])
"""


@pytest.mark.parametrize("starts", ["earlier", "main"])
def test_both_releases_share_a_scratch_folder_logs_and_a_database(mount, jobs, earlier, starts):
    m = mount("s3")
    for name in "held", "reopened":
        (m.backing / name).write_text("old\n")
    writers = []
    for name, offset, env in zip("ab", (0, 15), (earlier, {}) if starts == "earlier" else ({}, earlier)):
        writers.append(jobs.start(WRITER, name, offset, cwd=m.path, env=env))
        writers[-1].expect("ready")
    for writer in writers:
        writer.send()
    for writer in writers:
        writer.finish()
    assert eventually(lambda: not jobs.keepers())
    assert sorted(contents(m.backing)) == ["db", "held", "reopened"]
    for log in "held", "reopened":
        old, *rows = (m.backing / log).read_text().split()
        assert old == "old"
        assert sorted(rows, key=lambda row: row[0]) == [f"{name}{row}" for name in "ab" for row in range(15)]
    assert databases.rows(m.backing / "db") == list(range(30))
    assert copies_in(jobs.scratch) == []

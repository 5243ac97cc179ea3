"""What an earlier release left after a kill or a failure is finished by this one."""

import errno
import itertools
import shutil
from pathlib import Path

import h5py
import pytest

from support import databases
from support.hdf5 import datasets
from support.trees import contents, copies_in
from support.waiting import eventually

SERVER = Path(__file__).parents[1] / "programs" / "forking_server.py"
TREE = {"": None, "/a": b"a", "/sub": None, "/sub/b": b"b"}
# A statement, and the folder before and after it.
WORK = {
    "update": ("with open('file', 'r+') as file: file.write('new')", {"file": b"old"}, {"file": b"new"}),
    "replace": ("os.replace('temporary', 'file')", {"file": b"old", "temporary": b"new"}, {"file": b"new"}),
    "move-tree": (
        "os.rename('from', 'to')",
        *({f"{top}{name}": data for name, data in TREE.items()} for top in ("from", "to")),
    ),
}


CASES = [("s3", "update"), ("hdfs", "update"), ("s3", "replace"), ("s3", "move-tree")]
HOWS = ["command", "restarted job"]


@pytest.mark.parametrize(
    "release, profile, work, how",
    [("first", *case, how) for case in CASES for how in HOWS]
    + [("second", *case, how) for case, how in zip(CASES, itertools.cycle(HOWS))],
)
def test_records_and_spares_from_a_kill_at_any_step(mount, jobs, releases, release, profile, work, how):
    m, (statement, before, after) = mount(profile), WORK[work]
    server = jobs.start_python(SERVER, env=releases(release))
    for step in itertools.count():
        folder = m.backing / str(step)
        folder.mkdir()
        for name, data in before.items():
            (folder / name).mkdir() if data is None else (folder / name).write_bytes(data)
        server.send(f"os.chdir({str(m.path / str(step))!r}); exec({statement!r})")
        pid = int(server.expect("pid").split()[1])
        # Step 0 runs to its end, and takes the probe out of the way.
        with m.kill(pid, step or 10**6, after=True) as kill:
            server.send()
            server.expect("status")
            if step and not kill.fired:
                break
        for copies in jobs.scratch.glob("*/copies"):
            shutil.rmtree(copies)
    assert list(m.backing.glob("*/.fsshim/*.json"))

    if how == "command":
        jobs.cli("recover", m.path)
        result = m.backing
    else:
        result = jobs.cwd / "seen"
        jobs.run("import shutil, sys; shutil.copytree(*sys.argv[1:])", m.path, result)
    for folder in result.iterdir():
        assert contents(folder) in (before, after), f"after a kill at step {folder.name}"


DEFERRED = """
    import os, sqlite3

    database = sqlite3.connect("db", isolation_level=None)
    database.execute("CREATE TABLE t (x)")
    for row in range(20):
        database.execute("INSERT INTO t VALUES (?)", [row])
        with open("log", "a") as log:
            log.write(f"{row} ")
    os.kill(os.getpid(), 9)
"""
RESTARTED = """
    import sqlite3

    open("log", "a").close()
    database = sqlite3.connect("db", isolation_level=None)
    database.execute("DELETE FROM t WHERE x < 0")
    database.close()
"""


@pytest.mark.parametrize("how", HOWS)
def test_rows_and_commits_that_were_waiting(mount, jobs, releases, how):
    m = mount("s3")
    wanted = "".join(f"{row} " for row in range(20))
    jobs.run(DEFERRED, cwd=m.path, env=releases("first"), check=False)
    assert copies_in(jobs.scratch) and (m.backing / "log").read_text() != wanted
    jobs.cli("recover") if how == "command" else jobs.run(RESTARTED, cwd=m.path)
    assert (m.backing / "log").read_text() == wanted
    assert databases.rows(m.backing / "db") == list(range(20))
    assert eventually(lambda: not copies_in(jobs.scratch))


def test_copies_that_were_kept_when_publishing_failed(mount, jobs, earlier):
    m = mount("s3")
    for name in "file", "staged":
        (m.backing / name).write_text("old")
    with h5py.File(m.backing / "model.h5", "w") as file:
        file["old"] = 0
    code = """
        import contextlib, fsshim, h5py

        with contextlib.suppress(OSError), open("file", "r+") as file:
            file.write("new")
        with contextlib.suppress(OSError), h5py.File("model.h5", "a") as file:
            file["new"] = 1
        with contextlib.suppress(OSError), fsshim.stage("staged") as local:
            for end in "", ".index":
                with open(local + end, "w") as file:
                    file.write("new")
    """
    with m.fail(errno.ENOSPC, kinds="write", path="*.part", repeat=True):
        jobs.run(code, cwd=m.path, env=earlier, check=False)
    assert len(copies_in(jobs.scratch)) == 4
    assert '"unpublished": 3' in jobs.cli("doctor", m.path, "--json", check=False).stdout
    jobs.cli("recover")
    stored = contents(m.backing)
    assert stored.pop("model.h5") and datasets(m.backing / "model.h5") == {"old": 0, "new": 1}
    assert stored == dict.fromkeys(["file", "staged", "staged.index"], b"new")
    assert copies_in(jobs.scratch) == []


def test_copies_whose_writer_died_in_mid_update_are_named_and_not_published(mount, jobs, earlier):
    m = mount("hdfs")
    (m.backing / "file").write_text("old")
    with h5py.File(m.backing / "model.h5", "w") as file:
        file["old"] = 0
    before = contents(m.backing)
    code = """
        import os, h5py

        file = open("file", "r+b", buffering=0)
        file.write(b"n")
        model = h5py.File("model.h5", "a")
        model["new"] = range(100_000)
        os.kill(os.getpid(), 9)
    """
    jobs.run(code, cwd=m.path, env=earlier, check=False)
    copies = copies_in(jobs.scratch)
    done = jobs.cli("recover", check=False)
    assert done.returncode == 1 and len(copies) == 2 and all(str(copy) in done.stdout for copy in copies)
    assert jobs.run("print(open('file').read())", cwd=m.path).stdout == "old\n"
    assert {name: data for name, data in contents(m.backing).items() if ".fsshim" not in name} == before
    assert copies_in(jobs.scratch) == copies

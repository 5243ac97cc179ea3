"""A job that only reads sends no request that changes the mount."""

import sqlite3
from contextlib import closing

import h5py
import pytest

READERS = {
    "h5py": "import h5py; print(h5py.File('model.h5', 'r')['x'][()])",
    "sqlite": "import sqlite3; print(*sqlite3.connect('db').execute('SELECT x FROM t').fetchone())",
    "sqlite-ro": "from sqlite3 import *; print(*next(connect('file:db?mode=ro', uri=True).execute('SELECT x FROM t')))",
    "plain": "import os; os.listdir(); os.stat('text'); os.path.exists('missing'); print(open('text').read())",
}


@pytest.mark.parametrize("profile", ["s3", "s3-nodelete", "gcsfuse", "hdfs", "healthy"])
def test_reading_writes_nothing(mount, jobs, profile):
    m = mount(profile)
    with h5py.File(m.backing / "model.h5", "w") as file:
        file["x"] = 7
    with closing(sqlite3.connect(m.backing / "db")) as database:
        database.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (7)")
    (m.backing / "text").write_text("7")
    changes = {}
    for name, code in READERS.items():
        m.reset()
        # A scratch folder each, so that no reader profits from what another found out.
        assert jobs.run(code, cwd=m.path, env={"FSSHIM_SCRATCH": jobs.scratch_of(name)}).stdout == "7\n"
        changes[name] = m.log
    assert changes == dict.fromkeys(READERS, [])


def test_a_busy_reader_sees_a_copy_as_soon_as_another_process_has_made_one(mount, jobs):
    m = mount("sequential")
    (m.backing / "file").write_text("old")
    code = """
        import select, sys

        print(open("./file").read())
        while not select.select([sys.stdin], [], [], 0)[0]:
            open("./file").close()
        print(open("./file").read())
    """
    reader = jobs.start(code, cwd=m.path)
    reader.expect("old")
    writer = jobs.start("file = open('file', 'r+b', 0); file.write(b'new'); print('written'); input()", cwd=m.path)
    writer.expect("written")
    reader.send()
    assert reader.finish().stdout == "old\nnew\n"

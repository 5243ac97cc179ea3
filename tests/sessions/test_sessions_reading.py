"""Readers of HDF5 files and databases leave the mount alone, and a reader of a database can go on to write."""

import sqlite3
from contextlib import closing

import h5py
import netCDF4
import pytest

from support.databases import rows


def with_database(m):
    with closing(sqlite3.connect(m.backing / "db")) as database:
        database.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1), (2)")
    return m


def test_no_library_writes_in_order_to_read(mount, jobs):
    mounts = [with_database(mount(profile)) for profile in ("s3-readonly", "s3", "hdfs-defaults", "gcsfuse-defaults")]
    for m in mounts:
        with h5py.File(m.backing / "file.h5", "w") as file:
            file["x"] = [7]
        with netCDF4.Dataset(m.backing / "file.nc", "w") as dataset:
            dataset.title = "seven"
    code = """
        import os, sqlite3, sys
        import h5py, netCDF4, numpy, safetensors.numpy, tables

        for folder, backing in zip(sys.argv[1::2], sys.argv[2::2]):
            safetensors.numpy.save_file({"x": numpy.array([7])}, f"{backing}/weights")
            os.chdir(folder)
            assert safetensors.numpy.load_file("weights")["x"][0] == 7
            with h5py.File("file.h5") as file:
                assert file["x"][0] == 7
            with tables.open_file("file.h5") as file:
                assert file.root.x[0] == 7
            with netCDF4.Dataset("file.nc") as dataset:
                assert dataset.title == "seven"
            database = sqlite3.connect("db")
            for statement in "PRAGMA cache_size=100", "BEGIN", "SELECT sum(x) FROM t", "COMMIT":
                assert database.execute(statement).fetchall() in ([], [(3,)])
            database.close()
    """
    jobs.run(code, *(path for m in mounts for path in (m.path, m.backing)))
    assert [m.log for m in mounts] == [[]] * len(mounts)


def test_a_failed_read_leaves_a_new_folder_alone(mount, jobs):
    m = mount("s3")
    code = """
        import os, unittest
        import h5py

        os.makedirs("run/1")
        unittest.TestCase().assertRaises(FileNotFoundError, h5py.File, "run/1/m.h5", "r")
        with h5py.File("run/1/m.h5", "w") as file:
            file["x"] = 1
    """
    jobs.run(code, cwd=m.path)
    with h5py.File(m.backing / "run/1/m.h5") as file:
        assert file["x"][()] == 1


def test_a_link_leads_a_reader_to_the_lock_and_the_mount_of_its_file(mount, jobs):
    healthy, nolocks = mount("healthy"), mount("nolocks-37")
    with h5py.File(nolocks.backing / "file.h5", "w") as file:
        file["x"] = 1
    hdfs = mount("hdfs")
    (healthy.backing / "unlockable").symlink_to(nolocks.path / "file.h5")
    (healthy.backing / "staged").symlink_to(hdfs.path / "file.h5")
    code = """
        import h5py

        assert h5py.File("unlockable")["x"][()] == 1
        for value in 2, 3:
            with h5py.File("staged", "w") as writer:
                writer["x"] = value
                assert h5py.File("staged")["x"][()] == value
    """
    jobs.run(code, cwd=healthy.path)


@pytest.mark.parametrize("python", ["py38", "py314"])
def test_a_connection_keeps_its_settings_when_its_first_write_moves_it_to_a_copy(mount, jobs, python):
    m = with_database(mount("databricks"))
    code = """
        import sqlite3

        database = sqlite3.connect("db")
        database.row_factory = sqlite3.Row
        database.create_function("tenfold", 1, lambda x: 10 * x)
        database.execute("PRAGMA foreign_keys=ON")
        database.execute("BEGIN")
        for row in database.execute("SELECT x FROM t"):
            database.execute("INSERT INTO t VALUES (tenfold(?))", [row["x"]])
        assert database.execute("PRAGMA foreign_keys").fetchone()["foreign_keys"] == 1
        database.commit()
        database.close()
    """
    jobs.run(code, cwd=m.path, python=python)
    assert rows(m.backing / "db") == [1, 2, 10, 20]


def test_a_reader_in_place_follows_a_writer_that_replaces_the_file(mount, jobs):
    m = with_database(mount("hdfs"))
    code = """
        import sqlite3

        database = sqlite3.connect("file:db?mode=ro", uri=True)
        for _ in "ab":
            print("sum", *database.execute("SELECT sum(x) FROM t").fetchall()[0])
            input()
    """
    reader = jobs.start(code, cwd=m.path)
    assert reader.expect("sum") == "sum 3"
    jobs.run("import sqlite3; sqlite3.connect('db').executescript('INSERT INTO t VALUES (4)')", cwd=m.path, host="b")
    reader.send()
    assert reader.expect("sum") == "sum 7"


def test_a_name_that_was_just_renamed_is_found_on_a_mount_that_lags(mount, jobs):
    m = with_database(mount("rename-lag"))
    with h5py.File(m.backing / "file.h5", "w") as file:
        file["x"] = 7
    code = """
        import os, sqlite3
        import h5py

        os.rename("file.h5", "moved.h5")
        assert h5py.File("moved.h5")["x"][()] == 7
        os.rename("db", "moved.db")
        assert sqlite3.connect("moved.db").execute("SELECT sum(x) FROM t").fetchall() == [(3,)]
    """
    jobs.run(code, cwd=m.path)

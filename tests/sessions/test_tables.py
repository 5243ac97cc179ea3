"""PyTables, and pandas on top of it."""

import errno

import h5py
import pandas
import pytest

from support.hdf5 import datasets, names
from support.trees import copies_in
from support.waiting import eventually

TRY = """
    import sys
    import tables

    try:
        with tables.open_file(*sys.argv[1:]) as file:
            if file.mode == "w":
                file.create_array("/", "x", [1])
            print(file.filename, file.root.x[0])
    except tables.HDF5ExtError as error:
        print("busy" if "errno = 11" in str(error) else "failed")
"""


def test_writing_gives_no_readable_file_without_fsshim(mount, jobs):
    for each in (mount("hdfs"), mount("nolocks-37")):
        jobs.run(TRY, each.path / "file.h5", "w", shim=False, check=False)
        with pytest.raises((OSError, KeyError, RuntimeError)):
            datasets(each.backing / "file.h5")


def test_pandas_writes_appends_and_reads(mount, jobs):
    mounts = [mount(profile) for profile in ("hdfs", "s3", "rclone", "nolocks-37")]
    jobs.run(
        """
        import os, sys, unittest
        import pandas, tables

        raises = unittest.TestCase().assertRaises
        frame = pandas.DataFrame({"a": [1, 2]})
        for folder in sys.argv[1:]:
            os.chdir(folder)
            for _ in range(2):
                frame.to_hdf("frames.h5", key="rows", format="table", append=True)
            assert pandas.read_hdf("frames.h5").a.tolist() == [1, 2, 1, 2]
            with tables.open_file("links.h5", "a") as file:
                assert (file.filename, file.mode) == ("links.h5", "a")
                raises(ValueError, tables.open_file, "links.h5", "w")
                assert file.create_external_link("/", "rows", "frames.h5:/rows/table")().nrows == 4
            raises(FileNotFoundError, tables.open_file, "missing.h5")
            tables.open_file("memory.h5", "a", driver="H5FD_CORE", driver_core_backing_store=0).close()
        """,
        *(each.path for each in mounts),
    )
    for each in mounts:
        assert names(each) == ["frames.h5", "links.h5"]
        assert pandas.read_hdf(each.backing / "frames.h5").a.tolist() == [1, 2, 1, 2]
    assert copies_in(jobs.scratch) == []


def test_reading_a_read_only_mount_where_flock_fails(mount, jobs):
    nolocks = mount("nolocks-37", read_only=True)
    with h5py.File(nolocks.backing / "file.h5", "w") as file:
        file["x"] = [7]
    path = nolocks.path / "file.h5"
    assert jobs.run(TRY, path, shim=False).stdout == "failed\n"
    assert jobs.run(TRY, path).stdout == f"{path} 7\n"
    assert copies_in(jobs.scratch) == []


@pytest.mark.parametrize("written_since", [False, True])
def test_a_flush_that_was_put_off_arrives_unless_the_file_has_moved_on(written_since, mount, jobs):
    hdfs = mount("hdfs", latency=0.002)
    code = f"""
        import sys
        import numpy, tables

        file = tables.open_file(sys.argv[1], "w")
        file.create_array("/", "x", [1])
        file.flush()
        file.root.x[0] = 2
        file.flush()
        if {written_since}:
            file.create_array("/", "y", numpy.zeros(1 << 16))
        print("flushed")
        input()
        import subprocess
        subprocess.run("true")
        print("forced")
        input()
    """
    job = jobs.start(code, hdfs.path / "file.h5")
    job.expect("flushed")
    if not written_since:
        assert eventually(lambda: sum(change.target == "file.h5" for change in hdfs.log) == 2)
    job.send()
    job.expect("forced")
    assert datasets(hdfs.backing / "file.h5") == {"x": [1 if written_since else 2]}
    job.send()
    job.finish()
    assert copies_in(jobs.scratch) == []


def test_a_leafs_flush_arrives_and_fsync_forces_one(mount, jobs):
    hdfs = mount("hdfs", latency=0.002)
    code = """
        import os, sys
        import tables

        file = tables.open_file(sys.argv[1], "w")
        rows = file.create_earray("/", "x", obj=[1])
        rows.flush()
        input()
        for row in 2, 3:
            rows.append([row])
            rows.flush()
        os.fsync(file.fileno())
        os.kill(os.getpid(), 9)
    """
    job = jobs.start(code, hdfs.path / "file.h5")
    assert eventually(lambda: any(change.target == "file.h5" for change in hdfs.log))
    job.send()
    assert job.wait() == -9
    assert datasets(hdfs.backing / "file.h5") == {"x": [1, 2, 3]}


@pytest.mark.parametrize("is_full", [False, True])
def test_flush_a_second_writer_and_a_file_that_is_never_closed(mount, jobs, is_full):
    hdfs = mount("hdfs")
    job = jobs.start(
        """
        import sys
        import tables

        file = tables.open_file(sys.argv[1], "w")
        file.create_array("/", "x", [1])
        file.flush()
        file.root.x[0] = 2
        print("open")
        input()
        """,
        hdfs.path / "file.h5",
    )
    job.expect("open")
    assert datasets(hdfs.backing / "file.h5") == {"x": [1]}
    assert jobs.run(TRY, hdfs.path / "file.h5", "a").stdout == "busy\n"
    if is_full:
        hdfs.fail(errno.ENOSPC, kinds="write", repeat=True)
    job.send()
    assert bool(job.finish(check=False).returncode) == is_full
    assert datasets(hdfs.backing / "file.h5") == {"x": [1 if is_full else 2]}

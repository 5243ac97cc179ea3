"""When a staged HDF5 file reaches the mount, and what happens if it cannot."""

import errno
import shutil

import h5py
import pytest

from support.hdf5 import datasets, names
from support.trees import copies_in
from support.waiting import eventually

UPDATE = """
    import sys
    import h5py

    file = h5py.File(sys.argv[1], "a")
    file["ours"] = 1
    print("open")
    if input() == "close":
        try:
            file.close()
        except OSError as error:
            print(error.errno, error)
"""


@pytest.fixture
def hdfs(mount):
    hdfs = mount("hdfs")
    with h5py.File(hdfs.backing / "file.h5", "w") as file:
        file["old"] = 0
    return hdfs


def test_a_target_that_changed_is_kept_beside_ours(hdfs, jobs):
    job = jobs.start(UPDATE, hdfs.path / "file.h5")
    job.expect("open")
    with h5py.File(hdfs.backing / "file.h5", "a") as file:
        file["theirs"] = [2, 3]
    job.send("close")
    told = job.expect(f"{errno.ESTALE} ")
    job.finish()
    target, conflict = names(hdfs)
    assert conflict in told
    assert datasets(hdfs.backing / target) == {"old": 0, "theirs": [2, 3]}
    assert datasets(hdfs.backing / conflict) == {"old": 0, "ours": 1}


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_failed_publish_is_reported_and_loses_nothing(hdfs, jobs, ending):
    job = jobs.start(UPDATE, hdfs.path / "file.h5")
    job.expect("open")
    with hdfs.fail(errno.ENOSPC, kinds="write", path="*.part", repeat=True):
        job.send(ending)
        done = job.finish(check=False)
    [copy] = copies_in(jobs.scratch)
    assert str(copy) in (done.stdout if ending == "close" else done.stderr)
    assert (done.returncode == 0) == (ending == "close")
    assert datasets(hdfs.backing / "file.h5") == {"old": 0}
    jobs.cli("recover")
    assert datasets(hdfs.backing / "file.h5") == {"old": 0, "ours": 1}


def test_a_killed_writer_leaves_the_old_file_and_no_lock(hdfs, jobs):
    job = jobs.start(UPDATE, hdfs.path / "file.h5")
    job.expect("open")
    job.kill()
    job.wait()
    jobs.run("import h5py, sys; h5py.File(sys.argv[1], 'a')['next'] = 2", hdfs.path / "file.h5")
    assert datasets(hdfs.backing / "file.h5") == {"old": 0, "next": 2}


@pytest.mark.parametrize("library", ["h5py", "tables"])
def test_a_full_scratch_disk_leaves_the_old_file(hdfs, jobs, library):
    small_scratch = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m none "$FSSHIM_SCRATCH" && exec "$@"',
        "sh",
    ]
    done = jobs.run(
        """
        import sys
        import numpy

        library, data = __import__(sys.argv[2]), numpy.ones(1 << 20)
        with library.File(sys.argv[1], "w") as file:
            file.create_array("/", "x", data) if sys.argv[2] == "tables" else file.create_dataset("x", data=data)
        """,
        hdfs.path / "file.h5",
        library,
        prefix=small_scratch,
        check=False,
    )
    assert done.returncode != 0
    assert "set FSSHIM_SCRATCH to a larger disk" in done.stderr
    assert names(hdfs) == ["file.h5"]
    assert datasets(hdfs.backing / "file.h5") == {"old": 0}


@pytest.mark.parametrize("python", ["current", "old"])
def test_flushes_publish_snapshots_but_not_each_one(hdfs, jobs, tmp_path, python):
    job = jobs.start(
        """
        import sys
        import h5py

        file = h5py.File(sys.argv[1], "w")
        step = file.create_dataset("step", data=0)
        file.flush()
        print("flushed")
        input()
        for step[()] in range(1, 201):
            file.flush()
        print("flushed")
        input()
        """,
        hdfs.path / "file.h5",
        python=python,
    )

    def step():
        try:
            return datasets(shutil.copyfile(hdfs.backing / "file.h5", tmp_path / "snapshot.h5"))["step"]
        except FileNotFoundError:  # the mount cannot replace a file in one step
            return None

    job.expect("flushed")
    assert step() == 0
    hdfs.reset()
    job.send()
    job.expect("flushed")
    assert eventually(lambda: step() == 200)
    assert hdfs.counts["rename"] < 100
    job.kill()


def test_a_flush_just_before_the_close_does_not_send_a_large_file_twice(hdfs, jobs):
    jobs.run(
        """
        import sys
        import h5py, numpy

        with h5py.File(sys.argv[1], "w") as file:
            file["x"] = numpy.ones(64 << 20, "u1")
            file.flush()
            file["y"] = 1
        """,
        hdfs.path / "file.h5",
    )
    assert 64 << 20 < hdfs.bytes_written < 65 << 20

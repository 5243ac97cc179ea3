"""The only copy of a job's bytes is never deleted or overwritten."""

import errno
import os
import shutil
import time

import h5py
import pytest

from support import databases
from support.circumstances import SMALL_SCRATCH, use_up_allowance
from support.hdf5 import datasets
from support.trees import contents, copies_in


@pytest.mark.parametrize("spare_bytes", [0, 40_000])
def test_an_hdf5_file_that_closes_on_a_full_scratch_disk_is_stored_or_kept(mount, jobs, tmp_path, spare_bytes):
    m = mount("hdfs")
    code = """
        import os, shutil, sys
        import h5py

        scratch, spare = os.environ["FSSHIM_SCRATCH"], int(sys.argv[1])
        file = h5py.File("model.h5", "w")
        file["x"] = range(100_000)
        if not spare:
            file.flush()  # so that HDF5 itself needs no more room
        with open(f"{scratch}/filler", "wb") as filler:
            filler.write(bytes(shutil.disk_usage(scratch).free - spare))
        try:
            file.close()
        except OSError as error:
            print(error)
        # The scratch disk goes with this process.
        os.spawnlp(os.P_WAIT, "cp", "cp", "-a", scratch, sys.argv[2])
    """
    done = jobs.run(code, spare_bytes, tmp_path / "scratch", cwd=m.path, prefix=SMALL_SCRATCH, check=False)
    whole = m.backing / "model.h5"
    for copy in copies_in(tmp_path / "scratch") if done.stdout else ():
        if str(copy.relative_to(tmp_path / "scratch")) in done.stdout + done.stderr:
            whole = copy
    assert datasets(whole) == {"x": list(range(100_000))}


def test_what_a_failed_save_had_written_is_kept_and_named(mount, jobs):
    m = mount("s3")
    (m.backing / "model").write_text("old")
    code = """
        import fsshim

        with fsshim.stage("model") as local:
            with open(local, "w") as file:
                file.write("a week of training")
            raise RuntimeError("the last step of the save failed")
    """
    done = jobs.run(code, cwd=m.path, check=False)
    assert "RuntimeError: the last step" in done.stderr
    assert contents(m.backing) == {"model": b"old"}
    [copy] = copies_in(jobs.scratch)
    assert copy.read_text() == "a week of training" and str(copy.parent) in done.stderr


def test_an_hdf5_file_is_stored_when_its_block_raises(mount, jobs):
    m = mount("hdfs")
    code = "import h5py\nwith h5py.File('model.h5', 'w') as file:\n    file['x'] = 1\n    file['y'] = object()"
    assert "TypeError" in jobs.run(code, cwd=m.path, check=False).stderr
    assert datasets(m.backing / "model.h5") == {"x": 1}


def clean_scratch_under(job, jobs):
    job.expect("open")
    for folder in jobs.scratch.iterdir():
        shutil.rmtree(folder, ignore_errors=True)
    job.send()


@pytest.mark.parametrize("mode, wanted", [("a", b"old.onetwo"), ("r+", b"onetwo"), ("w+", b"onetwo")])
def test_a_file_is_stored_though_scratch_is_cleaned_under_it(mount, jobs, mode, wanted):
    m = mount("s3")
    (m.backing / "file").write_text("old.")
    code = """
        import os, sys

        with open("file", sys.argv[1]) as file:
            file.write("one")
            file.flush()
            file.fileno()
            print("open")
            input()
            file.write("two")
            file.flush()
            os.fsync(file.fileno())
    """
    job = jobs.start(code, mode, cwd=m.path)
    clean_scratch_under(job, jobs)
    job.finish()
    assert contents(m.backing) == {"file": wanted}


def test_an_hdf5_file_is_stored_though_scratch_is_cleaned_under_it(mount, jobs):
    m = mount("hdfs")
    code = """
        import h5py

        with h5py.File("model.h5", "w") as file:
            file["one"] = 1
            print("open")
            input()
            file["two"] = 2
    """
    job = jobs.start(code, cwd=m.path)
    clean_scratch_under(job, jobs)
    job.finish()
    assert datasets(m.backing / "model.h5") == {"one": 1, "two": 2}


def test_a_commit_is_stored_or_refused_when_scratch_is_cleaned_under_it(mount, jobs):
    m = mount("s3")
    code = """
        import sqlite3

        database = sqlite3.connect("db", isolation_level=None)
        database.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1)")
        print("open")
        input()
        database.execute("INSERT INTO t VALUES (2)")
        database.close()
    """
    job = jobs.start(code, cwd=m.path)
    clean_scratch_under(job, jobs)
    done = job.finish(check=False)
    assert databases.rows(m.backing / "db") == ([1] if done.returncode else [1, 2]), done.stderr


@pytest.mark.parametrize("later", [1, 60])
def test_a_large_file_that_changed_but_kept_its_size_is_a_conflict(mount, jobs, later):
    m, size = mount("s3"), 6_000_000
    target = m.backing / "file"
    target.write_bytes(b"o" * size)
    second = int(time.time()) - 100
    os.utime(target, (second + 0.5, second + 0.5))
    code = """
        file = open("file", "r+b")
        print("open")
        input()
        file.write(b"ours")
        try:
            file.close()
        except OSError as error:
            print(error.errno)
    """
    job = jobs.start(code, cwd=m.path)
    job.expect("open")
    theirs = b"o" * (size // 3) + b"theirs".ljust(size - size // 3, b"o")
    target.write_bytes(theirs)
    os.utime(target, (second + later, second + later))
    job.send()
    assert job.finish(check=False).stdout == f"open\n{errno.ESTALE}\n"
    [conflict] = m.backing.glob("file.conflict-*")
    assert (target.read_bytes() == theirs, conflict.read_bytes() == b"ours".ljust(size, b"o")) == (True, True)


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
def test_a_child_forked_before_its_file_moved_to_a_copy_is_not_overwritten_in_silence(mount, jobs, profile):
    m = mount(profile)
    code = """
        import os, sys

        file = open("file", "wb", buffering=0)
        file.write(b"....")
        moved, tell = os.pipe()
        if os.fork() == 0:
            os.read(moved, 1)
            file.seek(4)
            file.write(b"child")
            file.close()
            sys.exit()
        file.seek(0)
        file.write(b"head")
        os.write(tell, b"!")
        status = os.wait()[1]
        file.close()
        sys.exit(bool(status))
    """
    done = jobs.run(code, cwd=m.path, check=False)
    if done.returncode:
        assert "[Errno" in done.stderr
        assert any(data and data.startswith(b"head") for data in contents(m.backing).values())
    else:
        assert contents(m.backing) == {"file": b"headchild"}


FLUSHING = {
    "netCDF4": """
        file = netCDF4.Dataset("file.h5", "w")
        add, flush = lambda name: file.createVariable(name, "i4"), file.sync
        descriptor = lambda: os.open("file.h5", os.O_RDONLY)
    """,
    "tables": """
        file = tables.open_file("file.h5", "w")
        add, flush, descriptor = lambda name: file.create_array("/", name, [1]), file.flush, file.fileno
    """,
}


@pytest.mark.parametrize("library", FLUSHING)
def test_fsync_publishes_a_flush_that_was_deferred(mount, jobs, library):
    m = mount("hdfs")
    code = f"""
        import os, {library}

        {FLUSHING[library]}
        print("open")
        input()
        for name in "abc":
            add(name)
            flush()
        os.fsync(descriptor())
        print("synced")
        input()
    """
    job = jobs.start(code, cwd=m.path)
    job.expect("open")
    use_up_allowance(m, job)
    job.expect("synced")
    jobs.kill_everything(job)
    with h5py.File(m.backing / "file.h5") as file:
        assert sorted(file) == ["a", "b", "c"]

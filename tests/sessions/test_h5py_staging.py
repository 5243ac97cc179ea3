"""h5py on mounts that take only sequential writes."""

import errno

import h5py
import pytest

from support.hdf5 import datasets, names
from support.trees import SEQUENTIAL, copies_in

both_versions = pytest.mark.parametrize("python", ["current", "old"])

SAVE_MODEL = """
    import os, sys
    import numpy, tensorflow as tf
    import fsshim

    model = tf.keras.Sequential([tf.keras.Input((64,)), tf.keras.layers.Dense(64), tf.keras.layers.Dense(1)])
    batch = numpy.ones((1, 64), "float32")
    for folder in sys.argv[1:]:
        for _ in range(2):
            model.set_weights([weight + 1 for weight in model.get_weights()])
            model.save(f"{folder}/model.h5")
        assert tf.keras.models.load_model(f"{folder}/model.h5")(batch) == model(batch)
    print("saved")
    fsshim.uninstall()
    for folder in sys.argv[1:]:
        if os.fork() == 0:  # HDF5 crashes soon after a failed close
            try:
                model.save(f"{folder}/plain.h5")
            except (OSError, RuntimeError):
                print("refused")
            os._exit(0)
        os.wait()
"""


@both_versions
def test_keras_saves_a_model_that_loads(mount, jobs, python):
    mounts = [mount("hdfs"), mount("rclone")]
    done = jobs.run(SAVE_MODEL, *(each.path for each in mounts), python=python)
    assert done.stdout.split() == ["saved", "refused", "refused"]
    for each in mounts:
        assert names(each) == ["model.h5", "plain.h5"]
        with h5py.File(each.backing / "model.h5", "r") as file:
            assert "model_weights" in file
        assert done.stderr.count(f"fsshim: {each.path} does not support random writes") == 1


@both_versions
def test_every_mode(mount, jobs, python):
    others = [profile for profile in SEQUENTIAL if profile != "hdfs" and python == "current"]
    mounts = [mount("hdfs", open_missing_rw=errno.ENOTSUP), *map(mount, others)]
    jobs.run(
        """
        import os, pathlib, sys, unittest
        import h5py

        raises = unittest.TestCase().assertRaises
        for folder in sys.argv[1:]:
            os.chdir(folder)
            for name, mode in [("w.h5", "w"), (b"x.h5", "x"), (pathlib.Path("é ?#%.h5"), "w-"), ("a.h5", "a")]:
                with h5py.File(name, mode, userblock_size=512) as file:
                    file["first"] = [1, 2]
                    assert file["first"].file.filename == os.fsdecode(name)
            with h5py.File("a.h5", "a") as file:
                file["second"] = 3
            with h5py.File("x.h5", "r+") as file:
                file["first"][0] = 4
            with h5py.File("w.h5", "w") as file:
                file["other"] = 5
            with h5py.File("a.h5", "r") as file:
                assert file.userblock_size == 512
            raises(FileExistsError, h5py.File, "x.h5", "x")
            raises(FileNotFoundError, h5py.File, "missing.h5", "r+")
            raises(OSError, h5py.File, "missing.h5", "r")
            raises(OSError, h5py.File, "missing/file.h5", "w")
            raises(ValueError, h5py.File, "missing.h5", "mongoose")
            pathlib.Path("text").write_text("not HDF5")
            raises(OSError, h5py.File, "text", "a")
        """,
        *(each.path for each in mounts),
        python=python,
    )
    for each in mounts:
        assert names(each) == ["a.h5", "text", "w.h5", "x.h5", "é ?#%.h5"]
        assert datasets(each.backing / "a.h5") == {"first": [1, 2], "second": 3}
        assert datasets(each.backing / "x.h5") == {"first": [4, 2]}
        assert datasets(each.backing / "w.h5") == {"other": 5}
        assert datasets(each.backing / "é ?#%.h5") == {"first": [1, 2]}
        assert (each.backing / "text").read_text() == "not HDF5"
    assert copies_in(jobs.scratch) == []


@both_versions
def test_drivers(mount, jobs, python):
    hdfs = mount("hdfs")
    jobs.run(
        """
        import os, sys
        import h5py

        os.chdir(sys.argv[1])
        drivers = [("sec2", "sec2", {}), ("stdio", "stdio", {}), ("core", "core", {})]
        drivers += [("family-%02d", "family", {"memb_size": 4096})]
        drivers += [("split", "split", {})] * ("split" in h5py.registered_drivers())
        for name, driver, options in drivers:
            with h5py.File(name, "w", driver=driver, **options) as file:
                file["first"] = range(1000)
            with h5py.File(name, "r+", driver=driver, **options) as file:
                file["second"] = 2
                assert file.filename == name
        for name, mode in [("memory", "w"), ("memory", "a"), ("core", "r+")]:
            with h5py.File(name, mode, driver="core", backing_store=False) as file:
                file["unsaved"] = 3
        with h5py.File(h5py.h5f.create(b"low")) as file:
            file["first"] = range(1000)
        with h5py.File(h5py.h5f.open(b"low")) as file:
            file["second"] = 2
        """,
        hdfs.path,
        python=python,
    )
    expected = {"first": list(range(1000)), "second": 2}
    for name in ("sec2", "stdio", "core", "low"):
        assert datasets(hdfs.backing / name) == expected
    assert datasets(hdfs.backing / "family-%02d", driver="family", memb_size=4096) == expected
    if python == "current":
        assert datasets(hdfs.backing / "split", driver="split") == expected
    assert not [name for name in names(hdfs) if name.startswith((".", "memory"))]
    assert copies_in(jobs.scratch) == []


@both_versions
def test_one_file_opened_twice(mount, jobs, python):
    hdfs = mount("hdfs")
    jobs.run(
        """
        import os, sys, unittest
        import h5py

        raises = unittest.TestCase().assertRaises
        os.chdir(sys.argv[1])
        first = h5py.File("twice.h5", "w")
        first["a"] = 1
        second = h5py.File(os.path.abspath("twice.h5"), "a")
        assert (first.filename, second.filename) == ("twice.h5", os.path.abspath("twice.h5"))
        raises(OSError, h5py.File, "twice.h5", "w")
        os.chdir("/")
        first.close()
        second["b"] = second["a"][()] + 1
        second.close()

        os.chdir(sys.argv[1])
        with h5py.File("twice.h5", "r") as reader:
            raises(OSError, h5py.File, "twice.h5", "w")
            raises(OSError, h5py.File, "twice.h5", "r+")
            assert reader["b"][()] == 2

        with h5py.File("old.h5", "w") as moved:
            os.rename("old.h5", "new.h5")
            with h5py.File("old.h5", "w") as successor:
                moved["moved"], successor["successor"] = 1, 2
        """,
        hdfs.path,
        python=python,
    )
    assert names(hdfs) == ["new.h5", "old.h5", "twice.h5"]
    assert datasets(hdfs.backing / "twice.h5") == {"a": 1, "b": 2}
    assert datasets(hdfs.backing / "new.h5") == {"moved": 1}
    assert datasets(hdfs.backing / "old.h5") == {"successor": 2}


@both_versions
def test_files_that_are_never_closed(mount, jobs, python):
    hdfs = mount("hdfs")
    jobs.run(
        """
        import glob, multiprocessing, os, sys, time
        import h5py

        kept = []

        def leave_open(name):
            kept.append(h5py.File(name, "w", libver="latest").create_dataset("x", data=1))

        def published(name):
            return os.path.getsize(os.path.join(sys.argv[2], name)) > 0

        if __name__ == "__main__":
            os.chdir(sys.argv[1])
            leave_open("dropped")
            assert not published("dropped")
            kept.clear()
            assert published("dropped")

            leave_open("low-level")
            identifier = kept.pop().id
            assert not published("low-level")
            del identifier
            while glob.glob(os.environ["FSSHIM_SCRATCH"] + "/*/copies/*/data/low-level"):
                time.sleep(0.01)
            assert published("low-level")

            leave_open("exit")
            for method in ("fork", "spawn"):
                worker = multiprocessing.get_context(method).Process(target=leave_open, args=[method])
                worker.start()
                worker.join()
                assert published(method) and not published("exit")
        """,
        hdfs.path,
        hdfs.backing,
        python=python,
    )
    assert names(hdfs) == ["dropped", "exit", "fork", "low-level", "spawn"]
    for name in names(hdfs):
        assert datasets(hdfs.backing / name) == {"x": 1}
    assert copies_in(jobs.scratch) == []


def test_reading_copies_nothing_and_an_unchanged_file_is_not_sent_back(mount, jobs):
    hdfs = mount("hdfs")
    with h5py.File(hdfs.backing / "large.h5", "w") as file:
        file["x"] = range(1 << 20)
    read = "import h5py, sys; assert h5py.File(*sys.argv[1:])['x'][7] == 7"
    jobs.run(read, hdfs.path / "large.h5", "r")
    assert hdfs.bytes_read < 2 << 20
    jobs.run(read, hdfs.path / "large.h5", "a")
    assert hdfs.bytes_written < 1 << 20


def test_a_healthy_filesystem_sees_no_change(mount, jobs):
    healthy = mount("healthy")
    done = jobs.run(
        """
        import sys
        import h5py

        for folder in sys.argv[1:]:
            with h5py.File(f"{folder}/file.h5", "w") as file:
                file["x"] = 1
                assert h5py.h5f.get_name(file.id).decode() == f"{folder}/file.h5"
                assert file.id.get_access_plist().get_file_locking()[0]
        assert not hasattr(h5py.Group.__getitem__, "_self_wrapper")
        """,
        jobs.cwd,
        healthy.path,
    )
    assert done.stderr == ""
    assert names(healthy) == ["file.h5"]

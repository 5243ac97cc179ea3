"""netCDF4, and xarray on top of it."""

import errno

import netCDF4
import pytest

from support.hdf5 import names
from support.trees import copies_in
from support.waiting import eventually

FORMATS = ("NETCDF4", "NETCDF3_64BIT")
TRY = """
    import sys
    import netCDF4

    for path in sys.argv[2:]:
        try:
            with netCDF4.Dataset(path, sys.argv[1]) as dataset:
                if sys.argv[1] == "w":
                    dataset.createVariable("v", "i4")[...] = 1
                print(dataset["v"][:].sum() if sys.argv[1] == "w" else dataset["v"][7])
        except (OSError, RuntimeError) as error:
            print("busy" if getattr(error, "errno", None) == 11 else "failed")
"""


def values(path):
    with netCDF4.Dataset(path) as dataset:
        return dataset["v"][:].tolist()


def create(path, length, **options):
    with netCDF4.Dataset(path, "w", **options) as dataset:
        dataset.createDimension("t", length)
        dataset.createVariable("v", "i4", ("t",))[:] = range(length)


@pytest.mark.parametrize("profile", ["hdfs", "nolocks-37"])
def test_writing_fails_without_fsshim(mount, jobs, profile):
    assert jobs.run(TRY, "w", mount(profile).path / "file.nc", shim=False, check=False).stdout.split()[-1] == "failed"


def test_writing_appending_and_reading(mount, jobs):
    mounts = [mount(profile) for profile in ("hdfs", "alluxio", "rclone", "nolocks-37")]
    jobs.run(
        f"""
        import os, pathlib, sys, unittest
        import xarray
        from netCDF4 import Dataset

        raises = unittest.TestCase().assertRaises
        for folder in sys.argv[1:]:
            os.chdir(folder)
            for name, mode in zip({FORMATS}, "xa"):
                with Dataset(pathlib.Path(name), mode, format=name) as dataset:
                    dataset.createDimension("t", None)
                    dataset.createVariable("v", "i4", ("t",))[:] = [1, 2]
                    assert dataset.filepath() == name
                with Dataset(filename=name, mode="r+") as dataset:
                    dataset["v"][2] = 3
                with Dataset(name) as dataset:
                    assert (dataset["v"][:].tolist(), dataset.filepath()) == ([1, 2, 3], name)
                raises(OSError, Dataset, name, "w", clobber=False)
            raises(FileNotFoundError, Dataset, "missing")
            Dataset("memory", "w", diskless=True).close()

            xarray.Dataset(dict(v=("t", [4, 5]))).to_netcdf("xarray", engine="netcdf4")
            xarray.Dataset(dict(w=("t", [6, 7]))).to_netcdf("xarray", "a", engine="netcdf4")
            assert xarray.load_dataset("xarray", engine="netcdf4").w.values.tolist() == [6, 7]
        """,
        *(each.path for each in mounts),
    )
    for each in mounts:
        assert names(each) == sorted([*FORMATS, "xarray"])
        assert [values(each.backing / name) for name in names(each)] == [[1, 2, 3], [1, 2, 3], [4, 5]]
    assert copies_in(jobs.scratch) == []


def test_reading_where_flock_fails_copies_nothing(mount, jobs):
    mounts = [mount("nolocks-5"), mount("nolocks-37", read_only=True), mount("nolocks-95", shared_mmap=errno.ENODEV)]
    for each in mounts:
        create(each.backing / "file.nc", 4 << 20)
    paths = [each.path / "file.nc" for each in mounts]
    assert jobs.run(TRY, "r", *paths, shim=False).stdout.split() == ["failed"] * 3
    for each in mounts:
        each.reset()
    assert jobs.run(TRY, "r", *paths).stdout.split() == ["7"] * 3
    for each in mounts:
        assert each.bytes_read < 12 << 20
        assert names(each) == ["file.nc"]


def test_what_works_without_locks_stays_native(mount, jobs):
    classic, forgiven = mount("nolocks-37"), mount("nolocks-38")
    create(classic.backing / "file.nc", 8, format="NETCDF3_CLASSIC")
    create(forgiven.backing / "file.nc", 8)
    done = jobs.run(TRY, "a", classic.path / "file.nc", forgiven.path / "file.nc")
    assert done.stdout.split() == ["7", "7"]
    assert "written locally" not in done.stderr


def test_sync_a_second_writer_and_files_that_are_never_closed(mount, jobs):
    hdfs = mount("hdfs")
    job = jobs.start(
        """
        import gc, os, sys
        import netCDF4

        os.chdir(sys.argv[1])
        datasets = [netCDF4.Dataset(name, "w") for name in ("kept", "dropped")]
        for dataset in datasets:
            dataset.createVariable("v", "i4")[...] = 1
        datasets[0].sync()
        datasets[0]["v"][...] = 2
        del dataset, datasets[1]
        gc.collect()
        print("open")
        input()
        """,
        hdfs.path,
    )
    job.expect("open")
    assert values(hdfs.backing / "kept") == 1
    assert jobs.run(TRY, "a", hdfs.path / "kept").stdout.split() == ["busy"]
    assert eventually(lambda: len(copies_in(jobs.scratch)) == 1)
    job.send()
    job.finish()
    assert [values(hdfs.backing / name) for name in names(hdfs)] == [1, 2]

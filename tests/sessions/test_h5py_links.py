"""External links, virtual datasets and external storage, whose files HDF5 opens by itself."""

import h5py
import pytest

from support.hdf5 import datasets, names
from support.trees import copies_in

pytestmark = pytest.mark.parametrize("python", ["current", "old"])


@pytest.fixture
def mounts(mount):
    made = [mount("hdfs"), mount("nolocks-37"), mount("alluxio", locks=37)]
    for each in made:
        (each.backing / "run").mkdir()
        for number in range(2):
            with h5py.File(each.backing / "run" / f"part{number}.h5", "w") as file:
                file["x"] = [number * 10, number * 10 + 1]
    return made


def test_external_links(mounts, jobs, python):
    jobs.run(
        """
        import os, sys, unittest
        import h5py

        raises = unittest.TestCase().assertRaises
        for folder in sys.argv[1:]:
            os.chdir(folder)
            with h5py.File("run/main.h5", "w") as main, h5py.File("run/pending.h5", "w") as pending:
                os.chdir("/")
                pending["x"] = [5]
                main["relative"] = h5py.ExternalLink("part0.h5", "/")
                main["group/absolute"] = h5py.ExternalLink(f"{folder}/run/part1.h5", "/x")
                main["soft"] = h5py.SoftLink("/relative/x")
                main["pending"] = h5py.ExternalLink("pending.h5", "/x")
                main["broken"] = h5py.ExternalLink("missing.h5", "/")
                main["loop"] = h5py.ExternalLink("main.h5", "/loop")
                assert [main[name][0] for name in ("relative/x", "group/absolute", "soft", "pending")] == [0, 10, 0, 5]
                assert main["relative"].file.filename == f"{folder}/run/part0.h5"
                assert "relative/x" in main and "relative/y" not in main and main.get("broken") is None
                assert main.get("relative", getlink=True).filename == "part0.h5"
                raises(KeyError, main.__getitem__, "loop")
                with h5py.File("copy", "w", driver="core", backing_store=False) as copy:
                    main.copy("group", copy, expand_external=True)
                    main.copy("relative/x", copy)
                    assert isinstance(copy["group"].get("absolute", getlink=True), h5py.HardLink)
                    assert (copy["group/absolute"][0], copy["x"][1]) == (10, 1)
                main["relative/y"] = 2
                main["group"]["absolute"][0] = 3
                del main["loop"], main["broken"]
            with h5py.File(f"{folder}/run/main.h5", "r") as main:
                assert main["relative/y"][()] == 2 and main["relative"].file.mode == "r"
        """,
        *(each.path for each in mounts),
        python=python,
    )
    for each in mounts:
        assert names(each) == ["run", "run/main.h5", "run/part0.h5", "run/part1.h5", "run/pending.h5"]
        assert datasets(each.backing / "run/main.h5") == {"soft": [0, 1], "pending": [5]}
        assert datasets(each.backing / "run/part0.h5") == {"x": [0, 1], "y": 2}
        assert datasets(each.backing / "run/part1.h5") == {"x": [3, 11]}
    assert copies_in(jobs.scratch) == []


def test_virtual_datasets(mounts, jobs, python):
    jobs.run(
        """
        import os, sys
        import h5py, numpy

        expected = [[0, 1], [11, -1], [20, 21], [-1, -1]]
        for folder in sys.argv[1:]:
            os.chdir(folder)
            layout = h5py.VirtualLayout((4, 2), "i8")
            layout[0] = h5py.VirtualSource("part0.h5", "x", (2,))
            layout[1, :1] = h5py.VirtualSource(f"{folder}/run/part1.h5", "x", (2,))[1:]
            layout[2] = h5py.VirtualSource(".", "own", (2,))
            layout[3] = h5py.VirtualSource("missing.h5", "x", (2,))
            with h5py.File("run/main.h5", "w") as main:
                main["own"] = [20, 21]
                assert main.create_virtual_dataset("all", layout, fillvalue=-1)[:].tolist() == expected
            for mode in ("r", "a"):
                with h5py.File("run/main.h5", mode) as main:
                    assert numpy.array(main["all"]).tolist() == expected
                    if mode == "a":
                        main["all"][0, 1] = 7
        """,
        *(each.path for each in mounts),
        python=python,
    )
    for each in mounts:
        assert names(each) == ["run", "run/main.h5", "run/part0.h5", "run/part1.h5"]
        assert datasets(each.backing / "run/part0.h5") == {"x": [0, 7]}
    assert copies_in(jobs.scratch) == []


def test_a_virtual_dataset_that_grows_is_read_without_copying_its_sources(mount, jobs, python):
    hdfs = mount("hdfs")
    with h5py.File(hdfs.backing / "part.h5", "w") as file:
        file.create_dataset("x", data=[0], maxshape=(None,), chunks=(1 << 14,))
    with h5py.File(hdfs.backing / "main.h5", "w") as file:
        layout = h5py.VirtualLayout((1,), "i8", maxshape=(None,))
        layout[: h5py.h5s.UNLIMITED] = h5py.VirtualSource("part.h5", "x", (1,), maxshape=(None,))[: h5py.h5s.UNLIMITED]
        file.create_virtual_dataset("all", layout)
    with h5py.File(hdfs.backing / "part.h5", "a") as file:
        file["x"].resize((1 << 20,))
        file["x"][:] = range(1 << 20)
    read = "import h5py, sys; data = h5py.File(sys.argv[1], 'a')['all']; print(*data.shape, data[-1])"
    assert jobs.run(read, hdfs.path / "main.h5", python=python).stdout.split() == ["1048576", "1048575"]
    assert hdfs.bytes_read < 6 << 20

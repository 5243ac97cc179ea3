"""What fsshim costs on real object stores, counted in HTTP requests at the server."""

import sqlite3
from contextlib import closing

import h5py
import pytest

from support.clients import STORES

WRITE = "import sys; open(sys.argv[1] + '.txt', 'w').write('small')"
READ_HDF5 = "import h5py, os, sys; assert h5py.File(os.path.dirname(sys.argv[1]) + '/data.h5', 'r')['x'][0] == 7"
SAVE_HDF5 = "import h5py, sys\nwith h5py.File(sys.argv[1] + '.h5', 'w') as file: file['x'] = [7]"
LOCK = "import filelock, sys\nwith filelock.FileLock(sys.argv[1] + '.lock'): pass"
READ_SQLITE = """
    import os, sqlite3, sys
    assert sqlite3.connect(os.path.dirname(sys.argv[1]) + "/data.db").execute("select * from t").fetchall() == [(7,)]
"""


@pytest.fixture(scope="module", params=STORES)
def bucket(request, servers, tmp_path_factory):
    local = tmp_path_factory.mktemp("data")
    with h5py.File(local / "data.h5", "w") as file:
        file["x"] = [7]
    with closing(sqlite3.connect(local / "data.db")) as database:
        database.executescript("create table t (x); insert into t values (7)")
    with servers.open(request.param) as bucket:
        for path in local.iterdir():
            (bucket.path / path.name).write_bytes(path.read_bytes())
        (bucket.path / "data/train").mkdir(parents=True)
        (bucket.path / "data/train/data.h5").write_bytes((local / "data.h5").read_bytes())
        yield bucket


def requests_of(bucket, *programs, shim=True):
    """The requests of each program, as they run in turn on a new mount, of which fsshim knows nothing yet."""
    counted = []
    with bucket.mounted() as point:
        for code in programs:
            with bucket.counting() as requests:
                bucket.jobs.run(code, point / point.name, shim=shim)
            print(f"{bucket.kind}, {shim=}: {len(requests)} requests, {len(requests.changes)} changes")
            counted.append(requests)
    return counted


def test_a_first_small_write_needs_no_probe(bucket):
    (plain,), (shimmed,) = requests_of(bucket, WRITE, shim=False), requests_of(bucket, WRITE)
    assert plain.changes and len(shimmed) <= len(plain) + 3, "\n".join(shimmed)


@pytest.mark.parametrize("folder", ["", "/data/train"], ids=["top", "two-down"])
def test_reading_hdf5_costs_next_to_nothing(bucket, folder):
    code = READ_HDF5.replace("/data.h5", f"{folder}/data.h5")
    plain, shimmed = (requests_of(bucket, code, code, shim=shim) for shim in (False, True))
    assert plain[0] and len(shimmed[0]) <= len(plain[0]) + 3, "\n".join(shimmed[0])
    assert len(shimmed[1]) <= len(plain[1]) + 2, "\n".join(shimmed[1])


def test_reading_writes_nothing(bucket):
    assert [requests.changes for requests in requests_of(bucket, READ_HDF5, READ_SQLITE)] == [[], []]


@pytest.mark.parametrize("code", [SAVE_HDF5, LOCK], ids=["save-hdf5", "lock"])
def test_a_first_call_asks_only_what_it_needs(bucket, code):
    (requests,) = requests_of(bucket, code)
    assert 0 < len(requests) <= 60, "\n".join(requests)

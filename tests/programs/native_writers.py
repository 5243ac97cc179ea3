"""Runs an everyday job of each native writer in each folder that is given, and prints those that fail, as JSON."""

import json
import os
import sys
import traceback

import deltalake
import duckdb
import lmdb
import numpy as np
import pyarrow
import tensorstore


def with_orbax(path):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        for step in range(3):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(3, step)}))
        manager.wait_until_finished()
        assert manager.restore(2, args=ocp.args.StandardRestore({"w": np.zeros(3, int)}))["w"][0] == 2


def with_tensorstore(path):
    spec = {"driver": "zarr", "kvstore": f"file://{path}"}
    for value in 1, 2:
        tensorstore.open(spec, create=True, open=True, dtype="int32", shape=[4]).result()[:] = value
    assert tensorstore.open(spec).result().read().result()[0] == 2


def with_lmdb(path):
    for value in b"1", b"2":
        with lmdb.open(path) as environment, environment.begin(write=True) as transaction:
            transaction.put(b"key", value)
    with lmdb.open(path) as environment, environment.begin() as transaction:
        assert transaction.get(b"key") == b"2"


def with_duckdb(path):
    for _ in range(2):
        with duckdb.connect(path) as database:
            database.execute("create table if not exists t (x int); insert into t values (1); checkpoint")
    with duckdb.connect(path) as database:
        assert database.execute("select count(*) from t").fetchone() == (2,)


def with_deltalake(path):
    for _ in range(2):
        deltalake.write_deltalake(path, pyarrow.table({"x": [1]}), mode="append")
    assert deltalake.DeltaTable(path).version() == 1


WRITERS = {
    "orbax": with_orbax,
    "tensorstore": with_tensorstore,
    "LMDB": with_lmdb,
    "DuckDB": with_duckdb,
    "delta-rs": with_deltalake,
}


def fails(name, folder):
    try:
        WRITERS[name](os.path.join(folder, name))
    except Exception:
        print(folder, name, traceback.format_exc().splitlines()[-1][:300], file=sys.stderr)
        return True
    return False


print(json.dumps([[name for name in WRITERS if fails(name, folder)] for folder in sys.argv[1:]]), flush=True)
os._exit(0)  # a writer that failed may wait for ever

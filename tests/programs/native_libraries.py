"""Everyday work for libraries that do their own I/O.

Usage: native_libraries.py write|check FOLDER...   It prints the jobs that failed, as JSON.
"""

import json
import os
import sys
import traceback

import deltalake
import duckdb
import lmdb
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
import tensorstore as ts


def orbax_steps(path, writes):
    if writes:
        with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
            for step in range(3):
                manager.save(step, args=ocp.args.StandardSave({"w": np.arange(8) + step}))
    assert sorted(os.listdir(path)) == ["1", "2"]
    with ocp.CheckpointManager(path) as manager:
        restored = manager.restore(2, args=ocp.args.StandardRestore({"w": np.arange(8)}))
    assert restored["w"].tolist() == list(range(2, 10))


def zarr_array(path, writes):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": path}}
    for value in (1, 2) if writes else ():
        layout = ts.ChunkLayout(chunk_shape=[2, 4])
        array = ts.open(spec, create=True, open=True, dtype=ts.int32, shape=[4, 4], chunk_layout=layout).result()
        array[value:].write(value).result()
    assert ts.open(spec).result().read().result()[:, 0].tolist() == [0, 1, 2, 2]


def lmdb_keys(path, writes):
    for key, writemap in [(b"a", False), (b"b", True)] if writes else ():
        with lmdb.open(path, map_size=1 << 20, writemap=writemap) as store, store.begin(write=True) as transaction:
            transaction.put(key, key * 3)
    with lmdb.open(path, readonly=True, lock=False) as store, store.begin() as transaction:
        assert list(transaction.cursor()) == [(b"a", b"aaa"), (b"b", b"bbb")]


def duckdb_rows(path, writes):
    for value in (1, 2) if writes else ():
        with duckdb.connect(path) as database:
            database.execute(f"create table if not exists t (n int); insert into t values ({value})")
    with duckdb.connect(path, read_only=True) as database:
        assert database.execute("select n from t order by n").fetchall() == [(1,), (2,)]


def delta_table(path, writes):
    for value in (1, 2) if writes else ():
        deltalake.write_deltalake(path, pa.table({"n": [value]}), mode="append")
    table = deltalake.DeltaTable(path)
    rows = [pq.ParquetFile(name).read()["n"][0].as_py() for name in table.file_uris()]
    assert (table.version(), sorted(rows)) == (1, [1, 2])


def arrow_mapping(path, writes):
    if writes:
        with pa.create_memory_map(path, 8) as file:
            file.seek(4), file.write(b"tail")
            file.seek(0), file.write(b"head")
    with pa.memory_map(path) as file:
        assert file.read() == b"headtail"


failed = {}
for folder in sys.argv[2:]:
    for job in (orbax_steps, zarr_array, lmdb_keys, duckdb_rows, delta_table, arrow_mapping):
        try:
            job(os.path.join(folder, job.__name__), sys.argv[1] == "write")
        except Exception:
            failed[f"{folder}: {job.__name__}"] = traceback.format_exc()[-1500:]
print(json.dumps(failed))

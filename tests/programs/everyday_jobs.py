"""Small jobs of the standard library, h5py, SQLite and the lock libraries. See case_runner.py."""

import fcntl
import logging
import multiprocessing
import os
import shutil
import sqlite3
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import case_runner
import filelock
import h5py
import numpy
import portalocker


def together(count, function, *args):
    processes = [multiprocessing.get_context("fork").Process(target=function, args=args) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


def overwrite(here):
    for text in ("a long first version", "second"):
        Path(here, "é ?#.txt").write_text(text)


def check_overwrite(here):
    assert Path(here, "é ?#.txt").read_text() == "second"


def append(here):
    for row in range(3):
        with open(f"{here}/rows", "a") as file:
            file.write(f"{row}\n")
    with closing(logging.FileHandler(f"{here}/rows")) as handler:
        handler.emit(logging.makeLogRecord({"msg": "done"}))


def check_append(here):
    assert Path(here, "rows").read_text() == "0\n1\n2\ndone\n"


def update(here):
    Path(here, "file").write_bytes(b"0123456789")
    with open(f"{here}/file", "r+b") as file:
        file.seek(2)
        file.write(b"ab")
        file.truncate(6)


def check_update(here):
    assert Path(here, "file").read_bytes() == b"01ab45"


def replace(here):
    for text in ("old", "new"):
        with tempfile.NamedTemporaryFile("w", dir=here, delete=False) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, f"{here}/state")


def check_replace(here):
    assert {path.name: path.read_text() for path in Path(here).iterdir()} == {"state": "new"}


def archives(here):
    for mode in "wa":
        with zipfile.ZipFile(f"{here}/a.zip", mode) as archive:
            archive.writestr(mode, mode * 100_000)
    numpy.savez(f"{here}/a.npz", x=numpy.arange(5))
    numpy.save(f"{here}/a.npy", numpy.arange(5))


def check_archives(here):
    with zipfile.ZipFile(f"{here}/a.zip") as archive, numpy.load(f"{here}/a.npz") as arrays:
        assert [archive.read(name) for name in "wa"] == [b"w" * 100_000, b"a" * 100_000]
        assert list(arrays["x"]) == list(numpy.load(f"{here}/a.npy", mmap_mode="r")) == [0, 1, 2, 3, 4]


def trees(here):
    with tempfile.TemporaryDirectory() as local:
        os.makedirs(f"{local}/inner/deep")
        for name in ("top", "inner/deep/leaf"):
            Path(local, name).write_text(name)
        for name in ("first", "doomed"):
            shutil.copytree(local, f"{here}/{name}")
    os.makedirs(f"{here}/first/made/sub")
    Path(here, "first/made/sub/leaf").write_text("renamed/sub/leaf")
    os.rename(f"{here}/first/made", f"{here}/first/renamed")
    os.rename(f"{here}/first", f"{here}/moved")
    shutil.rmtree(f"{here}/doomed")


def check_trees(here):
    assert os.listdir(here) == ["moved"]
    assert sorted(os.listdir(f"{here}/moved")) == ["inner", "renamed", "top"]
    for name in ("top", "inner/deep/leaf", "renamed/sub/leaf"):
        assert Path(here, "moved", name).read_text() == name


def hdf5(here):
    with h5py.File(f"{here}/m.h5", "w") as file:
        file["replaced"] = [0]
    for mode, name in zip("waa", "xyz"):
        with h5py.File(f"{here}/m.h5", mode) as file:
            file[name] = numpy.arange(50_000)


def check_hdf5(here):
    with h5py.File(f"{here}/m.h5", "r") as file:
        assert {name: file[name][-1] for name in file} == dict.fromkeys("xyz", 49_999)


def insert(path, journal="delete"):
    with closing(sqlite3.connect(path, timeout=60 if os.path.exists(path) else 5)) as database:
        database.execute(f"pragma journal_mode = {journal}")
        database.execute("create table if not exists rows (value)")
        for value in range(3):
            database.execute("insert into rows values (?)", [value])
            database.commit()


def count_rows(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        return database.execute("select count(*) from rows").fetchone()[0]


def sqlite(here):
    together(1, insert, f"{here}/db")
    together(2, insert, f"{here}/db")


def check_sqlite(here):
    assert count_rows(f"{here}/db") == 9


def sqlite_wal(here):
    for _ in range(2):
        insert(f"{here}/db", "wal")


def check_sqlite_wal(here):
    assert count_rows(f"{here}/db") == 6


def is_refused(lock, path):
    with open(path, "a") as file:
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except PermissionError:
            if lock is fcntl.lockf:  # POSIX allows either error here, but not for flock
                return
            raise
    raise AssertionError("the lock was granted twice")


def kernel_locks(here):
    for lock in (fcntl.flock, fcntl.lockf):
        with open(f"{here}/locked", "a") as file:
            lock(file, fcntl.LOCK_EX)
            together(1, is_refused, lock, f"{here}/locked")
            file.write("held\n")


def check_kernel_locks(here):
    assert Path(here, "locked").read_text() == "held\n" * 2


def add_under(lock, counter):
    for _ in range(3):
        with lock(f"{counter}.lock", timeout=120):
            counter.write_text(str(int(counter.read_text()) + 1))


def lock_libraries(here):
    for name, lock in (("filelock", filelock.FileLock), ("portalocker", portalocker.Lock)):
        Path(here, name).write_text("0")
        together(2, add_under, lock, Path(here, name))


def check_lock_libraries(here):
    assert [Path(here, name).read_text() for name in ("filelock", "portalocker")] == ["6", "6"]


if __name__ == "__main__":
    case_runner.main(globals())

"""FSSHIM=report: the job meets the bare mount, and what fsshim would have cured is recorded."""

import json

import pytest

from support.trees import contents

STEPS = """
    import contextlib, fcntl, mmap, os, sqlite3, sys
    import h5py

    def append():
        with open("old", "a") as file:
            file.write("row")
    def go_back(buffering=-1):
        with open(f"back{buffering}", "wb", buffering) as file:
            file.write(b"abc"), file.seek(0), file.write(b"x")
    def go_back_unbuffered():
        go_back(0)
    def rename():
        open("new", "w").write("new")
        os.replace("new", "old")
    def lock():
        with open("old") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
    def change_mode():
        os.chmod("old", 0o600)
    def map_it():
        with open("old") as file:
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    def hdf5():
        with h5py.File("a.h5", "w") as file:
            file["x"] = [1]
    def database():
        with contextlib.closing(sqlite3.connect("db", timeout=0)) as connection:
            connection.execute("create table t (x)")
    def real_faults():
        for call in (lambda: open("missing"), lambda: open("old", "x"), lambda: os.rename("missing", "b"),
                     lambda: os.read(os.open("w", os.O_WRONLY | os.O_CREAT), 1), lambda: h5py.File("old"),
                     lambda: sqlite3.connect(":memory:").execute("nonsense")):
            try:
                call()
            except Exception as error:
                print(type(error).__name__)

    os.chdir(sys.argv[1])
    for name in sys.argv[2:]:
        try:
            globals()[name]()
        except Exception as error:
            print(name, type(error).__name__, getattr(error, "errno", None), flush=True)
    os._exit(0)  # HDF5 can crash at exit after a failed close
"""


@pytest.mark.parametrize(
    "profile, steps, recorded",
    [
        (
            "s3",
            "append go_back go_back_unbuffered rename change_mode real_faults",
            ["append", "chmod", "random-write", "random-write", "rename"],
        ),
        ("hdfs", "rename real_faults hdf5", ["h5py random-write", "replace"]),
        ("databricks", "append map_it database", ["append", "mmap", "sqlite3 random-write"]),
        ("nolocks-37", "lock hdf5 database", ["flock", "h5py flock", "sqlite3 fcntl"]),
        ("healthy", "append go_back go_back_unbuffered rename lock map_it hdf5 database real_faults", []),
    ],
)
def test_the_job_is_unchanged_and_its_failures_are_recorded(profile, steps, recorded, mount, jobs, tmp_path):
    seen = []
    for switch in "0", "report":
        m = mount(profile)
        (m.backing / "old").write_text("old")
        done = jobs.run(STEPS, m.path, *steps.split(), env={"FSSHIM": switch, "FSSHIM_LOG_DIR": tmp_path}, check=False)
        seen.append(
            (
                done.stdout,
                done.returncode,
                sorted(contents(m.backing)),
                [(change.kind, change.path) for change in m.log],
            )
        )
    for bare, watched in zip(*seen):
        assert watched == bare
    records = [json.loads(line) for file in tmp_path.iterdir() for line in file.read_text().splitlines()]
    found = [f"{record['library']} {record['fallback']}".removeprefix("python ") for record in records]
    assert sorted(set(found)) == sorted(set(recorded)) and len(found) >= len(recorded)
    assert all((record["outcome"], record["mount"]) == ("would-cure", str(m.path)) for record in records)
    assert bool(recorded) == ("would have cured" in done.stderr)


@pytest.mark.parametrize("python", ["current", "old"])
def test_file_objects_behave_as_they_did(python, mount, jobs):
    code = """
        import io, os, pathlib, sys
        os.chdir(sys.argv[1])
        for mode, options in [("w", {"newline": "\\r\\n", "encoding": "utf-16"}), ("a+", {"buffering": 1}),
                              ("wb", {"buffering": 5}), ("r+b", {}), ("ab", {"buffering": 0})]:
            file = open(pathlib.Path("f"), mode, **options)
            for _ in range(3):
                file.write(b"ab\\n" if "b" in mode else "ab\\n")
                print(os.stat("f").st_size)
            print(file, type(file), file.mode, isinstance(file, io.IOBase))
            del file
            print(open("f", "rb").read())
    """
    folder = mount("healthy").path
    bare, watched = (jobs.run(code, folder, env={"FSSHIM": switch}, python=python) for switch in ("0", "report"))
    assert watched.stdout.splitlines() == bare.stdout.splitlines() and not watched.stderr


@pytest.mark.parametrize("flags", [[], ["--native"]])
def test_it_stays_so_under_run(flags, mount, jobs):
    m = mount("azureml")
    code = "import os, sys; os.chdir(sys.argv[1]); open('a', 'w').close(); os.rename('a', 'b')"
    done = jobs.cli("run", *flags, "--", "python", "-c", code, m.path, env={"FSSHIM": " Report"}, check=False)
    assert done.returncode == 1 and done.stderr.count("would have cured") == 1
    assert {change.path for change in m.log} == {"a"} and contents(m.backing) == {"a": b""}


def test_tensorflows_errors_are_recorded(mount, jobs):
    code = """
        import sys, tensorflow as tf
        try:
            tf.io.gfile.rename(sys.argv[1] + "/a", sys.argv[1] + "/b")
        except tf.errors.OpError:
            print("refused")
    """
    m = mount("azureml")
    (m.backing / "a").touch()
    done = jobs.run(code, m.path, env={"FSSHIM": "report"})
    assert done.stdout == "refused\n" and f"fsshim: {m.path} does not support rename" in done.stderr

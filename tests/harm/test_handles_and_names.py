"""Several handles on one file, and names that look like fsshim's own, behave as on a disk."""

import pytest

from support import supervised
from support.jobs import Jobs
from support.trees import contents

TWO_HANDLES = """
    import itertools

    for first, second in itertools.product(["w", "x", "w+", "a"], ["a", "a+", "w", "r+"]):
        with open(f"{first} {second}", first) as held:
            with open(f"{first} {second}", second) as other:
                other.write("hhh")
            held.write("lllllll")
"""

NAMES = """
    import os, sys

    for folder in ".", f"fsshim-{os.geteuid()}/copies/0123456789abcdef/data", "copies/x/data":
        os.makedirs(folder, exist_ok=True)
        for name in "fsshim:a", "record.json", "a (deleted)":
            path = os.path.normpath(f"{folder}/{name}")
            for mode in "w", "a", "r+":
                with open(path, mode) as file:
                    file.write(mode * 2)
                    file.flush()
                    os.fsync(file.fileno())
            with open(path, "a") as file:
                os.rename(path, f"{path}.moved")
                file.write("late")
        print(sorted(os.listdir(folder)))
"""


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
@pytest.mark.parametrize("code", [TWO_HANDLES, NAMES], ids=["two handles", "names"])
def test_the_result_is_that_of_a_disk(mount, jobs, profile, code):
    m = mount(profile)
    assert jobs.run(code, cwd=m.path).stdout == jobs.run(code, shim=False).stdout
    assert contents(m.backing) == contents(jobs.cwd)


def test_names_like_those_of_scratch_are_ordinary_on_a_local_disk(mount, jobs, tmp_path):
    staged = f"log = open({str(mount('s3').path / 'log')!r}, 'a+')\n    import os, sys"
    code = NAMES.replace("import os, sys", staged)
    assert jobs.run(code, cwd=tmp_path).stdout == jobs.run(NAMES, shim=False).stdout
    assert contents(tmp_path) == contents(jobs.cwd)


def test_a_file_that_another_process_renames_while_it_is_open_can_be_rewritten(mount, jobs):
    m = mount("hdfs")
    code = """
        import os, sys

        for mode in "rb", "r+b", "wb", "w+b", "ab", "a+b":
            with open("old", "wb") as file:
                file.write(b"old")
            with open("old", mode) as first:
                first.fileno()
                os.system(f"{sys.executable} -c 'import os, sys; os.rename(*sys.argv[1:])' old {mode}")
                with open(mode, "w+b") as second:
                    os.write(second.fileno(), b"new")
    """
    jobs.run(code, cwd=m.path)
    assert contents(m.backing) == dict.fromkeys(["rb", "r+b", "wb", "w+b", "ab", "a+b"], b"new")


def test_a_shorter_version_of_a_file_does_not_wait_for_the_old_size(mount, jobs):
    m = mount("s3")
    code = """
        import sys
        with open(sys.argv[1], "wb") as file:
            file.write(bytes(int(sys.argv[2])))
        with open(sys.argv[1], "wb") as file:
            file.write(b"abc"), file.seek(0), file.write(b"x")
    """
    lookups = {}
    for name, size in ("probe", 3), ("same", 3), ("longer", 1000):
        m.reset()
        jobs.run(code, name, size, cwd=m.path)
        lookups[name] = m.counts["lookup"]
    assert lookups["longer"] < lookups["same"] + 10
    assert contents(m.backing) == dict.fromkeys(lookups, b"xbc")


@pytest.mark.parametrize("run", [supervised.unpatched, Jobs.run], ids=["native", "patches"])
@pytest.mark.parametrize("profile", ["hdfs", "databricks"])
def test_a_log_is_reopened_while_another_thread_keeps_deleting_it(mount, jobs, profile, run):
    code = """
        import contextlib, logging.handlers, os, threading, time

        def keep_deleting():
            for number in range(800):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink("log")
                time.sleep(number % 4 / 1000)

        handler = logging.handlers.WatchedFileHandler("log")
        deleter = threading.Thread(target=keep_deleting)
        deleter.start()
        while deleter.is_alive():
            handler.handle(logging.makeLogRecord({"msg": "row"}))
            time.sleep(0.001)
        handler.handle(logging.makeLogRecord({"msg": "last"}))
    """
    m = mount(profile)
    assert "Traceback" not in run(jobs, code, cwd=m.path).stderr
    assert (m.backing / "log").read_text().endswith("last\n")

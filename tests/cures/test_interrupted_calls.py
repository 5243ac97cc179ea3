"""Under the supervisor, a signal never makes one of Python's calls on names fail."""

import pytest

from support import supervised

STORM = """
    import importlib.util, os, shutil, signal, sys
    os.makedirs("kept/folder")
    for name in "abc":
        open(f"kept/{name}.py", "w").write("x")
    sys.path.insert(0, os.path.abspath("kept"))
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    for _ in range(int(sys.argv[1])):
        os.makedirs("tree/inner")
        open("tree/one", "w").write("x")
        os.rename("tree/one", "tree/two")
        os.chmod("tree/two", 0o600)
        os.utime("tree/two")
        os.getcwd()
        os.truncate("tree/two", 0)
        assert os.path.exists(b"tree/two") and sorted(os.listdir("tree")) == ["inner", "two"]
        assert sorted(entry.stat().st_size for entry in os.scandir("kept") if entry.is_file()) == [1, 1, 1]
        assert all(isinstance(entry, os.DirEntry) for entry in os.scandir("kept"))
        importlib.invalidate_caches()
        assert importlib.util.find_spec("a")
        shutil.rmtree("tree")
    signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.mark.parametrize("where, rounds", [("disk", 300), ("hdfs", 20)])
def test_a_storm_of_signals(mount, jobs, where, rounds):
    m = mount("hdfs")  # so that there is something to supervise
    supervised.run(jobs, "python", jobs.script(STORM), rounds, cwd=jobs.cwd if where == "disk" else m.path)


def test_nothing_of_this_is_loaded_without_a_supervisor(jobs):
    assert jobs.run("import sys; print([name for name in sys.modules if 'restarting' in name])").stdout == "[]\n"

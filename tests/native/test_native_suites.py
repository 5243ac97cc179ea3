"""Other projects' tests lose nothing on a mount that takes only sequential writes, with their patches disabled.

CI runs a seeded part of h5py's. With WHOLE_SUITES=1 it is all of them.
"""

import os
import re
from xml.etree import ElementTree

import pytest

from support import Unavailable, supervised
from support.trees import copies_in

PYTEST = """
    import random, sys, pytest
    class Sample:
        def pytest_collection_modifyitems(self, items):
            chance = random.Random(1).random
            items[:] = [item for item in items if chance() < float(sys.argv[2])]
    options = ["-q", "--tb=short", "-p", "pytest_mpi", "-p", "no:cacheprovider", "--junitxml", sys.argv[1]]
    if __name__ == "__main__":
        pytest.main(["--pyargs", "h5py.tests", *options], plugins=[Sample()])
"""


def passed(report):
    cases = ElementTree.parse(report).iter("testcase")
    bad = {"failure", "error", "skipped"}
    return {(case.get("classname"), case.get("name")) for case in cases if not {child.tag for child in case} & bad}


@pytest.mark.timeout(1800)
def test_h5pys_own_tests(mount, jobs, tmp_path):
    hdfs, script = mount("hdfs", entry_timeout=60), jobs.script(PYTEST)
    share = "1" if os.environ.get("WHOLE_SUITES") else "0.15"
    # Quiet, because one test takes anything on a child's stderr for a failure.
    env = {"FSSHIM_DISABLE": "h5py", "FSSHIM_LOG": "quiet", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    jobs.python(script, "disk.xml", share, env={**env, "TMPDIR": tmp_path}, shim=False, timeout=600)
    done = supervised.run(jobs, "python", script, "mount.xml", share, env={**env, "TMPDIR": hdfs.path}, timeout=1200)
    wanted = passed(jobs.cwd / "disk.xml")
    print(len(wanted), "pass on a disk")
    assert len(wanted) > 80 and hdfs.bytes_written > 100_000
    assert wanted - passed(jobs.cwd / "mount.xml") == set(), done.stdout[-8000:]
    assert copies_in(jobs.scratch) == []


@pytest.mark.timeout(900)
def test_cpythons_tests_of_sqlite3(mount, jobs, tmp_path):
    def outcome(done):
        if "No module named" in done.stderr:
            raise Unavailable("this Python was installed without its test package")
        return re.findall(r"^(?:FAIL|ERROR): .*|^Ran \d+ tests|^OK.*", done.stdout, re.MULTILINE)

    s3, suite = mount("s3"), ["-m", "test", "--verbose", "test_sqlite3"]
    wanted = outcome(jobs.python(*suite, shim=False, check=False, env={"TMPDIR": tmp_path}))
    env = {"FSSHIM_DISABLE": "sqlite3", "FSSHIM_LOG": "quiet", "TMPDIR": s3.path}
    done = supervised.run(jobs, "python", *suite, env=env, cwd=s3.path, check=False, timeout=800)
    print(wanted)
    assert wanted and outcome(done) == wanted, done.stdout[-5000:] + done.stderr[-3000:]
    assert s3.bytes_written > 50_000

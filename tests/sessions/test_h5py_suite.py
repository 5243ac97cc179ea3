"""h5py's own tests, with their temporary files on a mount that takes only sequential writes."""

from xml.etree import ElementTree

import pytest

from support.trees import copies_in

PYTEST = ["-m", "pytest", "--pyargs", "h5py.tests", "-q", "--tb=line", "-p", "pytest_mpi", "-p", "no:cacheprovider"]


def run(jobs, folder, *options, shim):
    """Return the names of the tests that pass, and of the rest."""
    report = jobs.cwd / f"{shim}.xml"
    # Quiet, because one test takes anything on a child's stderr for a failure.
    env = {"TMPDIR": folder, "FSSHIM_LOG": "quiet", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = jobs.python(*PYTEST, f"--junitxml={report}", *options, env=env, shim=shim, timeout=800, check=False)
    assert report.exists(), done.stdout + done.stderr
    cases = {(case.get("classname"), case.get("name")): case for case in ElementTree.parse(report).iter("testcase")}
    rest = {name for name, case in cases.items() if {child.tag for child in case} & {"failure", "error", "skipped"}}
    return cases.keys() - rest, rest


@pytest.mark.timeout(900)
def test_h5pys_own_tests_pass_on_hdfs(mount, jobs, tmp_path):
    # The real mount caches names too, and it spares most of the requests.
    hdfs = mount("hdfs", entry_timeout=60)
    passed, rest = run(jobs, hdfs.path, shim=True)
    assert len(passed) > 700
    # Only those that did not pass need a second opinion from a healthy disk.
    again = " or ".join({name.partition("[")[0] for _, name in rest})
    lost = sorted(rest & run(jobs, tmp_path, "-k", again, shim=False)[0])

    assert lost == []
    assert hdfs.bytes_written > 10 << 20
    assert copies_in(jobs.scratch) == []

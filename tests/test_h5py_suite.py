"""h5py's own tests, with their temporary files on a mount that takes only sequential writes."""

from xml.etree import ElementTree

import pytest

from support.trees import copies_in

PYTEST = ["-m", "pytest", "--pyargs", "h5py.tests", "-q", "--tb=line", "-p", "pytest_mpi", "-p", "no:cacheprovider"]


def start(jobs, folder, report, shim):
    # Quiet, because one test takes anything on a child's stderr for a failure.
    env = {"TMPDIR": folder, "FSSHIM_LOG": "quiet", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return jobs.start_python(*PYTEST, f"--junitxml={report}", env=env, shim=shim)


def passed(job, report):
    job.finish(timeout=800, check=False)
    assert report.exists(), job.stdout + job.stderr
    cases = ElementTree.parse(report).iter("testcase")
    outcomes = [(f"{case.get('classname')}.{case.get('name')}", {child.tag for child in case}) for case in cases]
    return {name for name, _ in outcomes} - {name for name, tags in outcomes if tags & {"failure", "error", "skipped"}}


@pytest.mark.timeout(900)
def test_h5pys_own_tests_pass_on_hdfs(mount, jobs, tmp_path):
    (tmp_path / "disk").mkdir()
    # The real mount caches names too, and without that the run takes half as long again.
    hdfs = mount("hdfs", entry_timeout=60)
    on_disk = passed(start(jobs, tmp_path / "disk", tmp_path / "disk.xml", shim=False), tmp_path / "disk.xml")
    on_hdfs = passed(start(jobs, hdfs.path, tmp_path / "hdfs.xml", shim=True), tmp_path / "hdfs.xml")

    lost = sorted(on_disk - on_hdfs)
    print(f"{len(on_disk) - len(lost)} of {len(on_disk)} pass; lost:", *lost, sep="\n")
    assert len(on_disk) > 700
    assert len(lost) <= 0.02 * len(on_disk), lost
    assert hdfs.bytes_written > 10 << 20
    assert copies_in(jobs.scratch) == []

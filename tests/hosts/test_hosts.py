"""The everyday jobs, on every supported Python and on hosts unlike the one that runs the tests."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from support import Unavailable
from support.circumstances import AS_A_USER
from support.lockers import OLD_KERNEL
from support.trees import contents, copies_in
from support.waiting import eventually

PROGRAM = Path(__file__).parents[1] / "programs" / "everyday_jobs.py"
ON_AN_OLD_KERNEL = [sys.executable, "-ISc", f"{OLD_KERNEL}\nimport sys; os.execv(sys.argv[1], sys.argv[1:])"]


def errors(done):
    by_folder = json.loads(done.stdout.splitlines()[-1])
    return {f"{folder}: {case}": error for folder, cases in by_folder.items() for case, error in cases.items()}


def assert_everyday_jobs_work(mount, jobs, permissions=False, **options):
    # Between them, these two need every fallback.
    mounts = mount("s3", permissions=permissions), mount("hdfs", locks=38, permissions=permissions)
    failed = errors(jobs.python(PROGRAM, "run", *(m.path for m in mounts), timeout=280, **options))
    assert not failed, "\n".join(f"{case}\n{error}" for case, error in failed.items())
    assert eventually(lambda: not copies_in(jobs.scratch))
    assert [name for m in mounts for name in contents(m.backing) if ".fsshim" in name] == []
    assert errors(jobs.python(PROGRAM, "check", *(m.backing for m in mounts), shim=False)) == {}


def test_the_jobs_fail_without_fsshim(mount, jobs):
    cases = ["append", "update", "replace", "archives", "trees", "hdf5", "sqlite", "kernel_locks"]
    done = jobs.python(PROGRAM, "run", mount("s3", locks=38).path, shim=False, env={"CASES": ",".join(cases)})
    assert len(errors(done)) == len(cases)


@pytest.mark.parametrize("minor", range(8, 15), ids="3.{}".format)
def test_every_python(mount, jobs, minor):
    assert jobs.python("-V", python=f"py3{minor}").stdout.startswith(f"Python 3.{minor}.")
    assert_everyday_jobs_work(mount, jobs, python=f"py3{minor}")


def test_a_kernel_without_open_file_description_locks(mount, jobs):
    ask = "import fcntl; fcntl.fcntl(open('/dev/zero'), fcntl.F_OFD_GETLK, bytes(32))"
    assert "[Errno 22]" in jobs.run(ask, shim=False, prefix=ON_AN_OLD_KERNEL, check=False).stderr
    assert_everyday_jobs_work(mount, jobs, prefix=ON_AN_OLD_KERNEL)


def test_a_user_who_is_not_root(mount, jobs):
    (jobs.cwd / "closed").touch(0)
    assert "PermissionError" in jobs.run("open('closed')", prefix=AS_A_USER, check=False).stderr
    assert_everyday_jobs_work(mount, jobs, permissions=True, prefix=AS_A_USER)


@pytest.fixture
def gvisor(jobs, tmp_path):
    """A prefix. The sandbox has no network, and sees this machine's folders, mounts included, as one 9p root."""
    if not shutil.which("runsc"):
        raise Unavailable("runsc is not installed")
    prefix = ["runsc", "--network=none", "--ignore-cgroups", f"--root={tmp_path}", "do", "--force-overlay=false"]
    done = jobs.run("pass", shim=False, prefix=prefix, check=False)
    if done.returncode:
        raise Unavailable(f"gVisor does not start: {done.stdout}{done.stderr}")
    return prefix


def test_gvisor_reads_its_own_root_in_silence(jobs, gvisor):
    done = jobs.run("print(open('/etc/passwd').read(), end='')", prefix=gvisor)
    assert (done.stdout, done.stderr) == (Path("/etc/passwd").read_text(), "")


def test_gvisor(mount, jobs, gvisor):
    assert_everyday_jobs_work(mount, jobs, prefix=gvisor)

"""The everyday jobs, on every supported Python and on hosts unlike the one that runs the tests."""

import errno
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


def deficient(mount, **overrides):
    """Between them, these two need every fallback."""
    return [mount("s3", **overrides), mount("hdfs", locks=38, **overrides)]


def assert_everyday_jobs_work(mounts, jobs, **options):
    jobs.python(PROGRAM, "run", *(m.path for m in mounts), timeout=280, **options)
    assert eventually(lambda: not copies_in(jobs.scratch))
    assert [name for m in mounts for name in contents(m.backing) if ".fsshim" in name] == []
    jobs.python(PROGRAM, "check", *(m.backing for m in mounts), shim=False, env=options.get("env"))


def test_the_jobs_fail_without_fsshim(mount, jobs):
    m, cases = (
        mount("sequential", locks=38),
        ["append", "update", "replace", "archives", "trees", "sqlite", "kernel_locks"],
    )
    done = jobs.python(PROGRAM, "run", m.path, shim=False, env={"CASES": ",".join(cases)}, check=False)
    assert f"failed: {[str(m.path / case) for case in cases]}" in done.stderr


@pytest.mark.parametrize("minor", range(8, 15), ids="3.{}".format)
def test_every_python(mount, jobs, minor):
    assert jobs.python("-V", python=f"py3{minor}").stdout.startswith(f"Python 3.{minor}.")
    assert_everyday_jobs_work(deficient(mount), jobs, python=f"py3{minor}")


def test_a_kernel_without_open_file_description_locks(mount, jobs):
    ask = "import fcntl; fcntl.fcntl(open('/dev/zero'), fcntl.F_OFD_GETLK, bytes(32))"
    assert "[Errno 22]" in jobs.run(ask, shim=False, prefix=ON_AN_OLD_KERNEL, check=False).stderr
    assert_everyday_jobs_work(deficient(mount), jobs, prefix=ON_AN_OLD_KERNEL)


def test_a_user_who_is_not_root(mount, jobs):
    (jobs.cwd / "closed").touch(0)
    assert "PermissionError" in jobs.run("open('closed')", prefix=AS_A_USER, check=False).stderr
    assert_everyday_jobs_work(deficient(mount, permissions=True), jobs, prefix=AS_A_USER)


def in_gvisor(jobs, bundle, mounts=()):
    if not shutil.which("runsc"):
        raise Unavailable("runsc is not installed")
    launcher = Path(__file__).parents[1] / "support" / "enter_gvisor.py"
    prefix = [sys.executable, "-IS", launcher, bundle, *(m.path for m in mounts), "--"]
    done = jobs.python("-Sc", "pass", shim=False, prefix=prefix, check=False)
    if done.returncode:
        raise Unavailable(f"gVisor does not start: {done.stdout}{done.stderr}")
    return prefix


def test_gvisor_reads_its_9p_root_in_silence(jobs, tmp_path):
    done = jobs.run("print(open('/etc/passwd').read(), end='')", prefix=in_gvisor(jobs, tmp_path))
    assert (done.stdout, done.stderr) == (Path("/etc/passwd").read_text(), "")


def test_gvisor(mount, jobs, tmp_path):
    # gVisor reads a file through the handle that wrote it, so under it nothing can read back on S3 or HDFS.
    # It also maps a file only at the first access, too late for a mount's refusal to be an error.
    sequential, unlocked = mount("databricks", rename=errno.EROFS, shared_mmap=None), mount("azureml", locks=38)
    prefix = in_gvisor(jobs, tmp_path, [sequential, unlocked])
    writing = "overwrite,append,update,replace,archives,trees,hdf5,sqlite,sqlite_wal"
    assert_everyday_jobs_work([sequential], jobs, prefix=prefix, env={"CASES": writing})
    assert_everyday_jobs_work([unlocked], jobs, prefix=prefix, env={"CASES": "kernel_locks,lock_libraries"})

"""Lock libraries, unchanged, on mounts whose locks fail."""

import shutil

import pytest

from support import Unavailable
from support.lockers import Locker, names_in, two_hosts

BROKEN = ["nolocks-9", "nolocks-37", "nolocks-38", "nolocks-95", "unlock-fails", "locks-always-granted"]

LIBRARIES = """
import os, sys
import filelock, portalocker
from iopath.common.file_io import file_lock

if sys.argv[1] == "late":
    import fsshim.auto

def iopath_lock(path):
    lock = file_lock(path)
    lock.timeout = 0  # in place of its hour
    return lock

makers = {
    "portalocker": lambda path: portalocker.Lock(path, timeout=0),
    "iopath": iopath_lock,
    "filelock": lambda path: filelock.FileLock(path, timeout=0),
}
for folder in sys.argv[2:]:
    for name, make in makers.items():
        path = os.path.join(folder, name)
        open(path, "w").close()  # as an earlier, failed attempt leaves it
        try:
            with make(path):
                try:
                    with make(path):
                        outcome = "granted twice"
                except (portalocker.LockException, filelock.Timeout):
                    outcome = "excludes"
            with make(path):
                print(name, outcome)
        except (OSError, NotImplementedError, portalocker.LockException):
            print(name, "fails")
"""
WORKS = ["portalocker excludes", "iopath excludes", "filelock excludes"]


@pytest.mark.parametrize("python", ["old", "current"])
def test_portalocker_iopath_and_filelock(mount, jobs, python):
    mounts = [mount(profile) for profile in BROKEN]
    folders = [each.path for each in mounts]
    for way, shim in (("early", True), ("late", False)):
        done = jobs.run(LIBRARIES, way, *folders, python=python, shim=shim)
        assert done.stdout.splitlines() == WORKS * len(mounts)
        assert [line.split()[1] for line in done.stderr.splitlines()] == list(map(str, folders)), "one line a mount"
    for each in mounts:
        assert not [name for name in names_in(each.backing) if "fsshim" in name]

    plain = jobs.run(LIBRARIES, "never", *folders, python=python, shim=False).stdout.splitlines()
    outcomes = [line.split()[1] for line in plain]
    assert outcomes[-3:] == ["granted"] * 3
    # Recent releases ignore a failed unlock, and recent filelock has a fallback of its own for some errors.
    assert set(outcomes[:-3] if python == "old" else outcomes[0:12:3] + outcomes[1:12:3]) == {"fails"}


@pytest.mark.parametrize("python", ["old", "current"])
def test_the_libraries_on_mounts_that_cannot_reopen_their_lock_files(mount, jobs, python):
    mounts = [mount(profile) for profile in ("hdfs", "s3", "databricks", "alluxio", "rclone")]
    done = jobs.run(LIBRARIES, "early", *[each.path for each in mounts], python=python)
    assert done.stdout.splitlines() == WORKS * len(mounts)
    assert not [name for each in mounts for name in names_in(each.backing) if "fsshim" in name]


def test_errno_524(mount, jobs):
    if not shutil.which("strace"):
        raise Unavailable("strace is not installed")
    strace = ["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace=flock", "-e", "inject=flock:error=524"]
    folder = mount("healthy").path
    plain = jobs.run(LIBRARIES, "never", folder, python="old", prefix=strace, shim=False)
    assert plain.stdout.split()[1::2] == ["fails"] * 3
    assert jobs.run(LIBRARIES, "early", folder, python="old", prefix=strace).stdout.splitlines() == WORKS


def test_eight_processes_fill_one_cache_where_flock_says_yes_to_all(mount, jobs):
    code = """
        import os, sys, time, filelock

        entry = sys.argv[1] + "/entry"
        print("ready")
        input()
        with filelock.FileLock(entry + ".lock"):
            if not os.path.exists(entry):
                print("filling")
                input()
                open(entry, "w").close()
    """

    def start(**options):
        hosts = two_hosts(mount, "locks-always-granted")
        ranks = [jobs.start(code, hosts[n % 2].path, host=f"h{n % 2}", python="old", **options) for n in range(8)]
        for rank in ranks:
            rank.expect("ready")
        for rank in ranks:
            rank.send()
        return ranks

    assert [rank.expect() for rank in start(shim=False)] == ["filling"] * 8
    ranks = start()
    for rank in ranks:
        rank.send()
    assert sum("filling" in rank.finish().stdout for rank in ranks) == 1


def test_nfs_open_modes(mount, jobs):
    here, there = two_hosts(mount, "nfs4")
    native = Locker(jobs, there.path / "f", shim=False)
    native.do("reader, writer = open(path), open(path, 'a')")
    assert (native.ask("lock(reader, EX)"), native.ask("lock(writer, SH)")) == ("EBADF", "EBADF")

    holder = Locker(jobs, here.path / "f", mode="r")
    holder.do("lock(file, EX)")
    assert not native.can_lock("SH")
    holder.do("lock(file, SH)")
    assert native.can_lock("SH") and not native.can_lock("EX")
    holder.do("lock(file, UN); writer = os.open(path, os.O_WRONLY); lock(writer, SH)")
    assert native.can_lock("SH") and not native.can_lock("EX")
    holder.do("os.close(writer)")
    native.do("lock(file, EX)")
    assert not holder.can_lock("EX")
    assert holder.job.finish().stderr.count("\n") == 1


def test_a_lock_call_that_never_returns_costs_one_probe(mount, jobs):
    code = """
        import fcntl, struct, sys
        with open(sys.argv[1], "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            fcntl.fcntl(file, fcntl.F_SETLKW, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
            fcntl.lockf(file, fcntl.LOCK_EX)
    """
    folder = mount("nfs3-hang")
    for rank in [jobs.start(code, folder.path / "f") for _ in range(4)]:
        assert "using lock files" in rank.finish().stderr
    jobs.run(code, folder.path / "f")
    assert (folder.counts["flock"], folder.counts["setlk"]) == (1, 1)


def test_working_locks_stay_native_and_silent(mount, jobs, tmp_path):
    mounts = [mount("healthy"), mount("nfs4")]
    code = """
        import fcntl, sys
        for folder in sys.argv[1:]:
            with open(folder + "/f", "a+") as file:
                for lock in (fcntl.flock, fcntl.lockf):
                    for operation in (fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN):
                        lock(file, operation)
                fcntl.lockf(file, fcntl.LOCK_EX, 1, 1)
    """
    assert jobs.run(code, tmp_path, *[each.path for each in mounts]).stderr == ""
    assert not [change for each in mounts for change in each.log if "fsshim-lock" in change.path]


@pytest.mark.parametrize("host", ["a", "b"])
def test_a_busy_lock_is_reported_while_the_clock_is_frozen(mount, jobs, host):
    path = mount("nolocks-37").path / "f"
    Locker(jobs, path, host="a").do("lock(file, EX)")
    rival = Locker(jobs, path, host=host)
    rival.do("import freezegun; freezegun.freeze_time('2020-01-01').start()")
    assert not rival.can_lock()
    rival.do("freezegun.freeze_time('2021-01-01').start()")  # which now finds fsshim's modules too
    assert not rival.can_lock()

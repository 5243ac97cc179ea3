"""The test filesystem does what its profiles say. fsshim plays no part here."""

import contextlib
import errno
import fcntl
import mmap
import os
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.mounts import mounted
from support.profiles import PROFILES


def on_file(mode, *steps, name="old"):
    def operation(root):
        with open(root / name, mode, buffering=0) as file:
            for step in steps:
                step(file)

    return operation


def write(file):
    file.write(b"data")


def rewind(file):
    file.seek(0)


def fsync(file):
    os.fsync(file)


def flock(file, operation=fcntl.LOCK_EX):
    fcntl.flock(file, operation | fcntl.LOCK_NB)


def lockf(file, operation=fcntl.LOCK_EX):
    fcntl.lockf(file, operation | fcntl.LOCK_NB)


def replace_open_file(root):
    with open(root / "old"):
        os.replace(root / "other", root / "old")


def bind(root):
    with socket.socket(socket.AF_UNIX) as listener, contextlib.chdir(root):
        listener.bind("socket")


def send_a_megabyte(file):
    with tempfile.TemporaryFile() as source:
        source.truncate(1 << 20)
        while os.sendfile(file.fileno(), source.fileno(), None, 1 << 20):
            pass


OPERATIONS = {
    "write": on_file("wb", write, write),
    "random write": on_file("wb", write, rewind, write),
    "append": on_file("ab", write),
    "update": on_file("r+b", write),
    "read back": on_file("w+b", write, rewind, lambda file: file.read()),
    "fsync": on_file("wb", write, fsync),
    "write after fsync": on_file("wb", write, fsync, write),
    "shrink": lambda root: os.truncate(root / "old", 1),
    "empty": lambda root: os.truncate(root / "old", 0),
    "mmap": on_file("rb", lambda file: mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).close()),
    "rename": lambda root: os.rename(root / "old", root / "new"),
    "replace": lambda root: os.replace(root / "other", root / "old"),
    "replace open": replace_open_file,
    "rename tree": lambda root: os.rename(root / "tree", root / "new"),
    "unlink": lambda root: os.unlink(root / "old"),
    "unlink open": on_file("rb", lambda file: os.unlink(file.name)),
    "chown": lambda root: os.chown(root / "old", os.geteuid(), os.getegid()),
    "fifo": lambda root: os.mkfifo(root / "new"),
    "socket": bind,
    "sendfile": on_file("wb", send_a_megabyte),
    "link": lambda root: os.link(root / "old", root / "new"),
    "symlink": lambda root: os.symlink("old", root / "new"),
    "chmod": lambda root: os.chmod(root / "old", 0o600),
    "utime": lambda root: os.utime(root / "old", (1, 2)),
    "xattr": lambda root: os.setxattr(root / "old", "user.key", b"value"),
    "flock": on_file("wb", flock),
    "lockf": on_file("wb", lockf),
    "flock read-only": on_file("rb", flock),
    "share write-only": on_file("wb", lambda file: flock(file, fcntl.LOCK_SH)),
    "unlock": on_file("wb", flock, lambda file: flock(file, fcntl.LOCK_UN)),
}

RENAMES = ["rename", "replace", "replace open", "rename tree"]
LOCKS = ["flock", "lockf", "flock read-only", "share write-only", "unlock"]
SEQUENTIAL = {
    1: ["append", "update", "shrink", "empty", "link", "symlink", "chmod", "utime"],
    5: ["write after fsync"],
    9: ["read back"],
    22: ["random write"],
    38: RENAMES,
}

MOUNTPOINT = {
    1: ["append", "shrink", "empty", "link", "symlink", "chmod", "utime", "chown"],
    5: ["write after fsync"],
    9: ["read back", "update"],
    22: ["random write", "fifo", "socket"],
    38: RENAMES,
    95: ["xattr"],
}

# Whatever is not listed must work.
REFUSALS = {
    "healthy": {},
    "hdfs": {
        1: ["link"],
        5: ["replace", "replace open"],
        95: ["random write", "update", "read back", "shrink", "symlink"],
    },
    "azureml": {30: RENAMES, 95: ["link", "symlink"]},
    **{f"nolocks-{code}": {code: LOCKS} for code in (5, 9, 37, 38, 95)},
    "nfs4": {9: ["flock read-only", "share write-only"]},
    "s3": MOUNTPOINT,
    "s3-nodelete": {**MOUNTPOINT, 1: [*MOUNTPOINT[1], "unlink", "unlink open"]},
    "databricks": {
        1: ["link"],
        19: ["mmap"],
        38: ["symlink"],
        95: ["random write", "append", "update", "shrink", "empty"],
    },
    "gcsfuse": {1: ["link"], 24: ["rename tree"]},
    "alluxio": {1: ["link"], 17: ["append", "update"], 19: ["mmap"], 95: ["symlink"]},
    "locks-always-granted": {},
    "unlock-fails": {38: ["unlock"]},
    "no-metadata": {95: ["chmod", "utime", "xattr", "fsync", "write after fsync"]},
    "flaky-rename": {13: ["replace open"]},
    "hdfs-defaults": {
        1: ["link"],
        5: ["replace", "replace open"],
        22: ["update"],
        95: ["random write", "symlink"],
    },
    "s3-1.21": MOUNTPOINT,
    "s3-express": {**MOUNTPOINT, 1: [*MOUNTPOINT[1][1:], "rename tree"], 5: [], 38: []},
    "sequential": SEQUENTIAL,
    "sequential-nodelete": {**SEQUENTIAL, 1: [*SEQUENTIAL[1], "unlink", "unlink open"]},
    "gcsfuse-defaults": {1: ["link"], 24: ["rename tree"], 95: ["xattr", "fifo", "socket"]},
    **{name: {} for name in ("nfs-silly", "rename-lag", "negative-cache", "lustre-xattr", "drvfs")},
    "smb-open": {13: ["replace open", "unlink open"]},
    "fixed-owner": {1: ["chown"]},
    "direct-io": {19: ["mmap"]},
    "gpfs-sendfile": {11: ["sendfile"]},
    "no-sockets": {95: ["fifo", "socket"]},
}


def error_of(function, *args):
    try:
        function(*args)
    except OSError as error:
        return error.errno
    return None


def attempt(m, name):
    (m.backing / name / "tree").mkdir(parents=True)
    for file in ("old", "other", "tree/leaf"):
        (m.backing / name / file).write_bytes(b"before")
    code = error_of(OPERATIONS[name], m.path / name)
    # Which of the two a refused link gives depends on the kernel.
    return errno.EPERM if (name, code) == ("link", errno.ENOSYS) else code


@pytest.mark.parametrize("profile", sorted(set(PROFILES) - {"nfs3-hang", "s3-readonly", "s3-no-flags"}))
def test_profile_refuses_what_it_names_and_nothing_else(mount, profile):
    m = mount(profile)
    refused = {name: code for name in OPERATIONS if (code := attempt(m, name))}
    assert refused == {name: code for code, names in REFUSALS[profile].items() for name in names}


@pytest.mark.parametrize(("program", "operation"), [("rclone", "random write"), ("bindfs", "rename")])
def test_real_program(mount, program, operation):
    m = mount(program)
    assert attempt(m, operation)
    (m.path / "file").write_bytes(b"data")
    assert (m.backing / "file").read_bytes() == b"data"


def test_alluxio_stores_a_backward_write_at_the_end(mount):
    m = mount("alluxio")
    OPERATIONS["random write"](m.path)
    assert (m.backing / "old").read_bytes() == b"datadata"


def test_read_write_open_of_a_missing_path(mount):
    m = mount("hdfs", open_missing_rw=95)
    flags = [os.O_RDWR, os.O_RDONLY]
    assert [error_of(os.open, m.path / "missing", each) for each in flags] == [95, errno.ENOENT]
    (m.path / "missing").open("w+b").close()


def test_mount_table_line(mount):
    plain, named = mount("sequential"), mount("sequential", fsname="bucket", subtype="gcsfuse")
    lines = [line.split()[:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    assert ["testfs", str(plain.path), "fuse"] in lines
    assert ["bucket", str(named.path), "fuse.gcsfuse"] in lines


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.replace(path.with_name("other"), path)])
def test_open_file_outlives_its_name(mount, remove):
    m = mount("healthy")
    (m.path / "other").touch()
    with open(m.path / "file", "w+b", buffering=0) as file:
        remove(m.path / "file")
        file.write(b"data")
        assert (os.fstat(file.fileno()).st_nlink, os.pread(file.fileno(), 9, 0)) == (0, b"data")
        assert len(os.listdir(m.backing)) == 1


def test_two_mounts_agree_at_once(mount):
    a = mount("healthy")
    b = mount("healthy", backing=a.backing)
    for contents in (b"one", b"two", b"longer"):
        (a.path / "file").write_bytes(contents)
        assert (b.path / "file").read_bytes() == contents
    with open(a.path / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        view[:1] = b"L"
        view.flush()
    assert (b.path / "file").read_bytes() == b"Longer"
    (a.path / "file").unlink()
    names = {f"{number:0100}" for number in range(500)}
    for name in names:
        (a.backing / name).touch()
    assert set(os.listdir(b.path)) == names


HOLD = """
    import fcntl, sys
    file = open(sys.argv[1], "a")
    print("waiting")
    getattr(fcntl, sys.argv[2])(file, fcntl.LOCK_EX)
    print("held")
    input()
"""


@pytest.mark.parametrize("lock", [flock, lockf])
@pytest.mark.parametrize(
    ("profile", "same_mount", "other_mount"),
    [("healthy", 11, None), ("nfs4", 11, 11), ("locks-always-granted", None, None)],
)
def test_lock_scope(mount, jobs, lock, profile, same_mount, other_mount):
    a = mount(profile)
    b = mount(profile, backing=a.backing)
    holder = jobs.start(HOLD, a.path / "old", lock.__name__, shim=False)
    holder.expect("held")
    assert [error_of(on_file("ab", lock), m.path) for m in (a, b)] == [same_mount, other_mount]
    holder.kill()
    holder.wait()
    on_file("ab", lock)(b.path)


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_lock_waiters_can_be_killed_or_served(mount, jobs, call):
    m = mount("nfs4")
    holder = jobs.start(HOLD, m.path / "lock", call, shim=False)
    holder.expect("held")
    doomed, patient = (jobs.start(HOLD, m.path / "lock", call, shim=False) for _ in range(2))
    while m.counts["flock"] + m.counts["setlk"] < 3:
        time.sleep(0.01)
    doomed.kill()
    assert doomed.wait(10) == -signal.SIGKILL
    holder.send()
    patient.expect("held")


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_hung_lock_call_ends_with_the_unmount(jobs, tmp_path, call):
    with mounted("nfs3-hang", tmp_path / "backing", tmp_path / "mount") as m:
        job = jobs.start(HOLD, m.path / "lock", call, shim=False)
        job.expect("waiting")
        time.sleep(0.3)
        assert job.poll() is None and "held" not in job.stdout
        assert os.listdir(m.path) == ["lock"]
    assert job.wait(10) == 1
    assert os.listdir(m.path) == []


def test_counters_and_log(mount):
    m = mount("healthy")
    (m.path / "a").write_bytes(b"x" * (1 << 20))
    (m.path / "a").rename(m.path / "b")
    (m.path / "b").read_bytes()
    assert (m.bytes_written, m.bytes_read, m.counts["rename"]) == (1 << 20, 1 << 20, 1)
    assert [change.kind for change in m.log] == ["create", "write", "flush", "rename"]
    assert m.log[-1] == ("rename", "a", "b")
    m.reset()
    assert (m.log, m.bytes_written) == ([], 0)


def test_latency_overlaps(mount):
    m = mount("healthy", latency=0.2)
    started = time.monotonic()
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(os.statvfs, [m.path] * 20))
    assert 0.2 <= time.monotonic() - started < 2


@pytest.mark.parametrize(("repeat", "later"), [(False, None), (True, 28)])
def test_failure_strikes_the_chosen_operation(mount, repeat, later):
    m = mount("healthy")
    names = ["1.bin", "2.txt", "3.bin", "4.bin"]
    with m.fail(errno.ENOSPC, at=2, kinds="write", path="*.bin", repeat=repeat) as fault:
        assert not fault.fired
        assert [error_of((m.path / name).write_bytes, b"x") for name in names] == [None, None, 28, later]
    assert fault.fired.path == "3.bin"
    (m.path / "5.bin").write_bytes(b"x")


@pytest.mark.parametrize("host", [None, "a"])
@pytest.mark.parametrize(("after", "left"), [(False, ["1"]), (True, ["1", "2"])])
def test_kill_strikes_only_its_job(mount, jobs, host, after, left):
    m = mount("healthy")

    def arm(job):
        m.kill(job, at=2, after=after)
        for _ in range(2):
            (m.path / "ours").mkdir()
            (m.path / "ours").rmdir()

    code = "import os; os.mkdir('1'); os.mkdir('2'); os.mkdir('3')"
    done = jobs.run(code, cwd=m.path, shim=False, host=host, on_start=arm, check=False)
    assert (done.returncode, sorted(os.listdir(m.backing))) == (-signal.SIGKILL, left)


def test_pause_holds_one_operation(mount, jobs):
    m = mount("healthy")
    pause = m.pause(kinds="write")
    job = jobs.start("open('file', 'w').write('data')", cwd=m.path, shim=False)
    assert pause.wait().path == "file"
    assert (m.backing / "file").read_text() == ""
    (m.path / "other").write_text("not held")
    pause.resume()
    job.finish()
    assert (m.backing / "file").read_text() == "data"

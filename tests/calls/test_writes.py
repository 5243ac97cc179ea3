"""open, pathlib and tempfile on mounts that take only sequential writes."""

import errno
import os
import zipfile

import numpy as np
import pytest

from support.trees import DEFICIENT, SEQUENTIAL, contents, copies_in
from support.waiting import eventually

IN_MOUNT = "import os, sys; os.chdir(sys.argv[1])\n"
# A prefix that gives a job a scratch disk of 1 MiB.
SMALL_SCRATCH = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c"]
SMALL_SCRATCH += ['mount -t tmpfs -o size=1m tmpfs "$FSSHIM_SCRATCH" && exec "$@"', "sh"]
ARCHIVES = """
    import logging, logging.handlers, os, sys, zipfile
    import numpy as np
    os.chdir(sys.argv[1])
    for size in 90_000, 50_000:  # the second goes over a larger file
        np.savez("arrays.npz", a=np.arange(size), b=np.ones(3))
    np.save("array.npy", np.arange(50_000))
    for mode, name in ("w", "first"), ("a", "second"):
        with zipfile.ZipFile("archive.zip", mode) as archive:
            archive.writestr(name, name * 5000)
    for run in range(2):
        handler = logging.FileHandler("train.log")
        handler.emit(logging.makeLogRecord({"msg": f"run {run}"}))
        handler.close()
    rotating = logging.handlers.RotatingFileHandler("rotating.log", maxBytes=10, backupCount=2)
    for row in "first", "second", "third":
        rotating.emit(logging.makeLogRecord({"msg": row}))
    assert np.load("arrays.npz")["a"].sum() == np.arange(50_000).sum()
    assert zipfile.ZipFile("archive.zip").testzip() is None
"""


@pytest.mark.parametrize("profile", SEQUENTIAL)
def test_archives_fail_without_fsshim(profile, mount, jobs):
    assert jobs.run(ARCHIVES, mount(profile).path, shim=False, check=False).returncode == 1


@pytest.mark.parametrize(
    "profile, python", [*((name, "current") for name in [*DEFICIENT, "nolocks-38", "nfs4"]), ("s3", "old")]
)
def test_archives_and_logs(profile, python, mount, jobs):
    m = mount(profile)
    jobs.run(ARCHIVES, m.path, python=python)
    assert (np.load(m.backing / "arrays.npz")["a"] == np.load(m.backing / "array.npy")).all()
    with zipfile.ZipFile(m.backing / "archive.zip") as archive:
        assert [archive.read(name) for name in archive.namelist()] == [b"first" * 5000, b"second" * 5000]
    logs = {name: data for name, data in contents(m.backing).items() if not name.startswith("ar")}
    assert logs == {
        "train.log": b"run 0\nrun 1\n",
        "rotating.log": b"third\n",
        "rotating.log.1": b"second\n",
        "rotating.log.2": b"first\n",
    }
    assert copies_in(jobs.scratch) == []


@pytest.mark.parametrize("python", ["current", "old"])
@pytest.mark.parametrize("profile", ["s3", "rclone"])
def test_text_pathlib_and_tempfile(profile, python, mount, jobs):
    m = mount(profile)
    code = """
        import io, os, pathlib, sys, tempfile
        os.chdir(sys.argv[1])
        path = pathlib.Path("é #1?.txt")
        path.write_text("one\\ntwo\\n", encoding="utf-16")
        with path.open("r+", encoding="utf-16") as file:
            assert (file.mode, file.name, file.readline()) == ("r+", str(path), "one\\n")
            file.seek(0)
            file.write("ONE")
        os.symlink(os.path.abspath("linked"), sys.argv[2])
        with io.open(os.fsencode(sys.argv[2]), "w+", newline="\\r\\n") as file:
            file.write("abc\\n")
            file.seek(0)
            assert file.read(1) == "a"
        with tempfile.TemporaryFile(dir=".") as file:
            file.write(b"gone")
            file.seek(0)
            assert file.read() == b"gone"
        with tempfile.NamedTemporaryFile(dir=".") as file:
            file.write(b"seen")
            file.flush()
            assert open(file.name, "rb").read() == b"seen"
        with tempfile.TemporaryDirectory(dir=".") as folder:
            with open(os.path.join(folder, "log"), "a") as file:
                file.write("row")
        path.replace("renamed.txt")
    """
    jobs.run(code, m.path, jobs.cwd / "link", python=python)
    assert contents(m.backing) == {"renamed.txt": "ONE\ntwo\n".encode("utf-16"), "linked": b"abc\r\n"}


@pytest.mark.parametrize("flags", ["os.O_EXCL", "os.O_TRUNC"])
@pytest.mark.parametrize("profile, options", [("rclone", {}), ("s3", {}), ("hdfs", {"size_hidden": True})])
def test_a_bare_descriptors_writes_are_seen_at_once(profile, options, flags, mount, jobs):
    m = mount(profile, **options)
    code = f"""
        import os, sys
        os.chdir(sys.argv[1])
        read, shared, deleted = (os.open(name, os.O_WRONLY | os.O_CREAT | {flags}) for name in "abc")
        for descriptor in read, shared, deleted:
            os.write(descriptor, b"one")
        assert open("a").read() == "one" and os.stat("a").st_size == 3
        with open("b", "r+") as file:
            file.write("ONE")
        os.unlink("c")
        for descriptor in read, shared, deleted:
            os.write(descriptor, b"two")
            os.close(descriptor)
    """
    jobs.run(code, m.path, timeout=30)
    assert contents(m.backing) == {"a": b"onetwo", "b": b"ONEtwo"}


def test_a_read_write_descriptor_works_in_c_and_mmap(mount, jobs):
    m = mount("databricks")
    code = """
        import mmap, os, sys
        import numpy as np
        os.chdir(sys.argv[1])
        with open("mapped", "w+b") as file:
            os.write(file.fileno(), b"......")
            os.pwrite(file.fileno(), b"ab", 0)
            with mmap.mmap(file.fileno(), 0) as mapping:
                mapping[2:4] = b"cd"
                os.fsync(file.fileno())
                mapping[4:6] = b"ef"
        array = np.memmap("array", "u1", "w+", shape=4)  # outlives its file object
        array[:] = [1, 2, 3, 4]
        assert np.fromfile("array", "u1").tolist() == [1, 2, 3, 4]
    """
    assert jobs.run(code, m.path, shim=False, check=False).returncode == 1
    jobs.run(code, m.path)
    assert contents(m.backing) == {"mapped": b"abcdef", "array": bytes([1, 2, 3, 4])}


# On S3 the close of numpy's duplicate ends the upload, so nothing can follow its part.
@pytest.mark.parametrize("profile, after_numpy", [("s3", 0), ("sequential", 5), ("hdfs", 5)])
def test_sequential_output_needs_no_scratch(profile, after_numpy, mount, jobs):
    m = mount(profile)
    code = """
        import os, sys, tempfile
        import numpy as np
        os.chdir(sys.argv[1])
        data = b"0123456789abcdef" * (1 << 18)
        for mode in "wb", "w+b", "xb":
            with open(mode, mode) as file:
                file.write(data[:1000])
                file.seek(file.tell())
                file.write(data[1000:])
                file.truncate()
        with open("tofile", "wb") as file:
            end = len(data) - int(sys.argv[2])
            np.frombuffer(data[:end], "u1").tofile(file)
            file.write(data[end:])
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
            file.write(data)
        os.replace(file.name, "named")
        descriptor, name = tempfile.mkstemp(dir=".")
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(name, "mkstemp")
    """
    jobs.run(code, m.path, after_numpy, prefix=SMALL_SCRATCH)
    names = ["wb", "w+b", "xb", "tofile", "named", "mkstemp"]
    assert contents(m.backing) == dict.fromkeys(names, b"0123456789abcdef" * (1 << 18))


@pytest.mark.parametrize("mode", ["r+b", "ab"])
def test_no_room_for_a_copy_is_a_clear_error_that_leaves_the_file(mode, mount, jobs):
    m = mount("s3")
    (m.backing / "large").write_bytes(b"x" * (4 << 20))
    code = IN_MOUNT + f"with open('large', {mode!r}) as file: file.write(b'y')"
    failure = jobs.run(code, m.path, prefix=SMALL_SCRATCH, check=False).stderr.splitlines()[-1]
    assert "Errno 28" in failure and "FSSHIM_SCRATCH" in failure and "'large'" in failure
    assert contents(m.backing) == {"large": b"x" * (4 << 20)}


def test_scratch_is_private_and_never_on_the_mount(mount, jobs):
    m = mount("hdfs")
    code = """
        import os, sys
        with open(sys.argv[1], "w+b") as file:
            print(os.readlink(f"/proc/self/fd/{file.fileno()}"))
    """
    local = jobs.run(code, m.path / "file", env={"TMPDIR": m.path, "FSSHIM_SCRATCH": m.path / "scratch"}).stdout
    assert not local.startswith(str(m.path))
    assert os.stat(local.partition("/copies/")[0]).st_mode & 0o777 == 0o700
    assert contents(m.backing) == {"file": b""}


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
def test_a_file_that_changed_meanwhile_is_not_overwritten(profile, mount, jobs):
    m = mount(profile)
    (m.backing / "file").write_bytes(b"old")
    job = jobs.start(IN_MOUNT + "with open('file', 'r+') as f: f.write('our'); print('open'); input()", m.path)
    job.expect("open")
    (m.backing / "file").write_bytes(b"new")
    job.send()
    failure = job.finish(check=False).stderr.splitlines()[-1]
    (conflict,) = m.backing.glob("file.conflict-*")
    assert contents(m.backing) == {"file": b"new", conflict.name: b"our"}
    assert conflict.name in failure and job.returncode == 1


@pytest.mark.parametrize("ending", ["file.close()", "del file", "pass", "file.flush(); os._exit(0)"])
def test_a_failed_publish_is_never_silent(ending, mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_bytes(b"old")
    job = jobs.start(
        IN_MOUNT + f"file = open('file', 'r+'); file.write('new'); print('open'); input(); {ending}", m.path
    )
    job.expect("open")
    with m.fail(errno.ENOSPC, repeat=True, kinds="write", path="*.part"):
        job.send()
        done = job.finish(check=False)
    (kept,) = copies_in(jobs.scratch)
    assert done.returncode and str(kept) in done.stderr and "No space" in done.stderr
    assert contents(m.backing) == {"file": b"old"}
    jobs.cli("recover")
    assert contents(m.backing) == {"file": b"new"} and copies_in(jobs.scratch) == []


def test_writes_after_fsync_and_from_a_late_finalizer(mount, jobs):
    m = mount("s3")
    code = """
        import os, sys
        os.chdir(sys.argv[1])
        class Goodbye:
            file = open("metrics", "w", buffering=1)
            def __del__(self):
                self.file.write("bye\\n")
        Goodbye.file.write("one\\n")
        os.fsync(Goodbye.file.fileno())
        Goodbye.file.write("two\\n")
        goodbye = Goodbye()
    """
    assert jobs.run(code, m.path, shim=False, check=False).returncode == 1
    jobs.run(code, m.path)
    assert contents(m.backing) == {"metrics": b"one\ntwo\nbye\n"}


def test_going_back_on_a_mount_that_shows_no_size_until_close(mount, jobs):
    m = mount("hdfs", size_hidden=True)
    code = """
        import os, sys
        import numpy as np
        with open(sys.argv[1], "wb", 0) as file:
            np.frombuffer(b"abcd", "u1").tofile(file)
            file.write(b"efgh")
            assert os.fstat(file.fileno()).st_size == 0 and file.seek(-1, os.SEEK_END) == 7
            file.write(b"H")
    """
    jobs.run(code, m.path / "file")
    assert contents(m.backing) == {"file": b"abcdefgH"}


def test_real_errors_keep_their_type_and_name(mount, jobs):
    code = """
        import os, sys
        os.chdir(sys.argv[1])
        os.mkdir("folder")
        open("there", "w").close()
        for name, mode in ("missing", "r+"), ("no/parent", "a"), ("there", "x+"), ("folder", "a"), ("there", "wr"):
            try:
                open(name, mode)
            except (OSError, ValueError) as error:
                print(repr(error), error)
        try:
            os.open("missing", os.O_RDWR)
        except OSError as error:
            print(repr(error), error)
    """
    on_disk = jobs.run(code, jobs.cwd, shim=False).stdout
    assert len(on_disk.splitlines()) == 6
    assert jobs.run(code, mount("hdfs", open_missing_rw=95).path).stdout == on_disk


def test_a_mount_that_cannot_delete_still_takes_updates_without_growing_litter(mount, jobs):
    m = mount("s3-nodelete")
    code = IN_MOUNT + "with open('file', 'a+') as file: file.write('x')"
    jobs.run(code, m.path)
    jobs.run(code, m.path)
    names = set(contents(m.backing))
    jobs.run(code, m.path)
    assert (m.backing / "file").read_bytes() == b"xxx" and set(contents(m.backing)) == names


def test_a_new_archive_is_sent_without_a_spare(mount, jobs):
    m = mount("s3")
    code = """
        import sys, zipfile
        with zipfile.ZipFile(sys.argv[1], "w") as archive:
            archive.writestr("small", "x")
            archive.writestr("large", "x" * (8 << 20))
    """
    jobs.run(code, m.path / "archive.zip")
    assert zipfile.ZipFile(m.backing / "archive.zip").testzip() is None and m.bytes_written < 9 << 20


def test_an_unbuffered_update_that_was_flushed_outlives_a_kill(mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_bytes(b"old")
    code = "import os; file = open('file', 'r+b', 0); file.write(b'new'); file.flush(); os.kill(os.getpid(), 9)"
    jobs.run(code, cwd=m.path, check=False)
    assert eventually(lambda: not jobs.keepers())
    assert contents(m.backing) == {"file": b"new"}

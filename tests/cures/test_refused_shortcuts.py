"""Owners, a filesystem's own attributes, shared mappings and fast copies."""

import errno
import os
import random

import pytest

from support import Unavailable
from support.trees import contents, copies_in

DATA = random.Random(1).randbytes((1 << 20) + 5)
CHOWN = """
    import os, pathlib, shutil, sys
    pathlib.Path("result").write_text("result")
    path = shutil.move("result", sys.argv[1])
    os.chown(path, 1, 1)
    os.lchown(path, 1, 1)
    shutil.chown(path, user=1)
    os.chown("result", uid=1, gid=-1, dir_fd=os.open(sys.argv[1], os.O_RDONLY), follow_symlinks=False)
    with open(path, "a") as file:
        os.fchown(file.fileno(), 1, 1)
"""
COPIES = """
    import os, shutil, sys
    os.chdir(sys.argv[1])
    size = os.path.getsize("source")
    shutil.copyfile("source", "copyfile")
    shutil.copy2("source", "copy2")
    shutil.move(shutil.copy("source", sys.argv[2]), "move")
    for name, copy, stops_at in (
        ("sendfile", lambda a, b: os.sendfile(b, a, None, size + 9), (size, size)),
        ("sendfile-at", lambda a, b: os.sendfile(b, a, offset=0, count=size), (0, size)),
        ("range", lambda a, b: os.copy_file_range(a, b, size), (size, size)),
        ("range-at", lambda a, b: os.copy_file_range(a, b, size, 0, 0), (0, 0)),
    ):
        files = os.open("source", os.O_RDONLY), os.open(name, os.O_WRONLY | os.O_CREAT)
        assert copy(*files) == size
        assert tuple(os.lseek(file, 0, os.SEEK_CUR) for file in files) == stops_at
    try:
        os.sendfile(os.open("sendfile", os.O_WRONLY | os.O_APPEND), files[0], 0, 1)
    except OSError as error:
        print(error.errno)
"""
COPIED = dict.fromkeys("source copyfile copy2 move sendfile sendfile-at range range-at".split(), DATA)


@pytest.fixture
def root():
    if os.geteuid():
        raise Unavailable("only root may give a file away")


@pytest.mark.parametrize("profile", ["fixed-owner", "s3"])
def test_a_change_of_owner_is_skipped(profile, root, mount, jobs):
    assert "PermissionError" in jobs.run(CHOWN, mount(profile).path, shim=False, check=False).stderr
    m = mount(profile)
    assert jobs.run(CHOWN, m.path).stderr.count("chown; skipping it") == 1
    assert contents(m.backing) == {"result": b"result"}


def test_a_change_of_owner_that_a_disk_refuses_stays_an_error(root, mount, jobs):
    m = mount("fixed-owner")
    (m.backing / "file").touch()
    code = """
        import os, sys
        for name, user in ("file", 0), ("file", 1), ("missing", 0):
            try:
                os.chown(os.path.join(sys.argv[1], name), user, -1)
                print(0)
            except OSError as error:
                print(error.errno)
    """
    done = jobs.run(code, m.path, prefix=["setpriv", "--bounding-set=-chown", "--inh-caps=-chown"])
    assert list(map(int, done.stdout.split())) == [0, errno.EPERM, errno.ENOENT]


@pytest.mark.parametrize("python", ["current", "old"])
def test_a_filesystems_own_attribute_is_not_copied(python, mount, jobs):
    m = mount("lustre-xattr")
    (m.backing / "from").mkdir()
    (m.backing / "from/file").write_text("x")
    os.setxattr(m.backing / "from/file", "user.note", b"kept")
    os.chmod(m.backing / "from/file", 0o444)
    code = """
        import os, shutil, sys
        os.chdir(sys.argv[1])
        shutil.copytree("from", sys.argv[2])
        os.setxattr(sys.argv[2], "lustre.lov", os.getxattr("from", "lustre.lov"))
    """
    assert "Errno 13" in jobs.run(code, m.path, "plain", shim=False, check=False, python=python).stderr
    assert jobs.run(code, m.path, "to", python=python).stderr.count("skipping it") == 1
    copy = m.backing / "to/file"
    assert (copy.read_text(), os.getxattr(copy, "user.note"), copy.stat().st_mode & 0o777) == ("x", b"kept", 0o444)


def test_a_mapping_for_reading_needs_no_copy_and_writes_nothing(mount, jobs):
    m = mount("direct-io")
    save = "import joblib, numpy; a = numpy.arange(2e6); numpy.save('a.npy', a); joblib.dump({'a': a}, 'a.joblib')"
    jobs.run(save, cwd=m.backing, shim=False, python="extras")
    code = """
        import mmap, sys
        import joblib, numpy

        for array in numpy.load("a.npy", mmap_mode="r"), joblib.load("a.joblib", mmap_mode="r")["a"]:
            assert isinstance(array, numpy.memmap) and array[-1] == 2e6 - 1 and not array.flags.writeable
        changed = numpy.load("a.npy", mmap_mode="c")
        changed[0] = 5
        with open("a.npy", "rb") as file:
            for options in {"access": mmap.ACCESS_READ}, {"prot": mmap.PROT_READ}:
                mapping = mmap.mmap(file.fileno(), 0, **options)
                assert mapping[1:6] == b"NUMPY" and isinstance(mapping, mmap.mmap) and memoryview(mapping).readonly
            try:
                mmap.mmap(file.fileno(), 0)
            except PermissionError:
                print("refused")
    """
    assert "No such device" in jobs.run(code, cwd=m.path, shim=False, check=False, python="extras").stderr
    m.reset()
    done = jobs.run(code, cwd=m.path, python="extras")
    assert done.stdout.split() == ["refused"] and done.stderr.count("mapping privately") == 1
    assert m.log == [] and m.bytes_read < 16e6


@pytest.mark.parametrize("profile", ["direct-io", "databricks"])
def test_a_mapping_for_writing_reaches_the_mount(profile, mount, jobs):
    code = """
        import mmap, sys
        import numpy

        def stored(name):
            return open(f"{sys.argv[1]}/{name}", "rb").read()

        array = numpy.memmap("array", mode="w+", shape=3)
        array[:] = 1
        del array
        assert stored("array") == b"\\1\\1\\1"
        with open("array", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            mapping[1] = 2
        assert stored("array") == b"\\1\\2\\1"
        left_open = numpy.memmap("array", mode="r+")
        left_open[2] = 3
    """
    m = mount(profile)
    assert jobs.run(code, m.backing, cwd=m.path, shim=False, check=False).returncode == 1
    jobs.run(code, m.backing, cwd=m.path)
    assert contents(m.backing) == {"array": b"\1\2\3"}


def test_a_copy_that_stops_midway_is_finished(mount, jobs):
    m = mount("gpfs-sendfile")
    (m.backing / "source").write_bytes(DATA)
    assert "BlockingIOError" in jobs.run(COPIES, m.path, jobs.cwd, shim=False, check=False).stderr
    done = jobs.run(COPIES, m.path, jobs.cwd)
    assert contents(m.backing) == COPIED
    assert int(done.stdout) == errno.EINVAL and done.stderr.count("reading and writing") == 1


def test_a_refused_copy_file_range_is_made_by_hand(mount, jobs):
    m = mount("healthy")
    (m.backing / "source").write_bytes(DATA)
    strace = ["strace", "-qq", "-o", os.devnull, "-e", "copy_file_range", "-e", "inject=copy_file_range:error=EAGAIN"]
    assert "BlockingIOError" in jobs.run(COPIES, m.path, jobs.cwd, prefix=strace, shim=False, check=False).stderr
    jobs.run(COPIES, m.path, jobs.cwd, prefix=strace)
    assert contents(m.backing) == COPIED


def test_a_full_mount_stays_an_error(mount, jobs):
    m = mount("gpfs-sendfile")
    (m.backing / "source").write_bytes(DATA)
    m.fail(errno.ENOSPC, at=2, kinds="write", path="copyfile", repeat=True)
    assert "No space left" in jobs.run(COPIES, m.path, jobs.cwd, check=False).stderr


def test_assumptions_lead_to_the_same_cures(root, jobs, tmp_path):
    (tmp_path / "source").write_bytes(DATA)
    code = """
        import mmap, os, shutil
        shutil.copyfile("source", "copy")
        os.chown("copy", 1, 1)
        with open("copy", "rb") as file:
            assert mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)[:] == file.read()
    """
    done = jobs.run(code, cwd=tmp_path, env={"FSSHIM_ASSUME": f"{tmp_path}=no-sendfile,no-chown,no-mmap"})
    assert len(done.stderr.splitlines()) == 3 and (tmp_path / "copy").stat().st_uid == 0
    assert contents(tmp_path) == {"source": DATA, "copy": DATA} and copies_in(jobs.scratch) == []

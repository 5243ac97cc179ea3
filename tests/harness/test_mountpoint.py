"""The model of Mountpoint for S3 follows the product's rules. fsshim plays no part here."""

import fcntl
import os
import subprocess
from errno import EBADF, EEXIST, EINVAL, EIO, ENOSYS, ENOTEMPTY, EPERM, ESTALE
from pathlib import Path

import pytest

from support.trees import contents
from support.waiting import eventually

NEW = os.O_WRONLY | os.O_CREAT


def refusal(code):
    return pytest.raises(OSError, match=rf"\[Errno {code}\]")


@pytest.fixture
def bucket(mount):
    def make(profile="s3", **overrides):
        m = mount(profile, **overrides)
        (m.backing / "old").write_bytes(b"old")
        return m

    return make


def opened(path, flags):
    return open(os.open(path, flags), "r+b" if flags & os.O_RDWR else "wb" if flags & os.O_WRONLY else "rb", 0)


def close_in_a_child(file):
    subprocess.run(["true"], stdout=file, check=True)


@pytest.mark.parametrize(
    "profile, name, flags, writes",
    [
        ("s3", "new", os.O_CREAT, True),
        ("s3", "old", os.O_TRUNC, True),
        ("s3", "old", 0, False),
        ("s3", "old", os.O_APPEND, False),
        ("s3-no-flags", "old", os.O_TRUNC, False),
        ("s3-express", "old", os.O_APPEND, True),
    ],
)
def test_a_read_write_handle_goes_one_way(bucket, profile, name, flags, writes):
    with opened(bucket(profile).path / name, os.O_RDWR | flags) as file:
        ways = [lambda: os.pread(file.fileno(), 1, 0), lambda: file.write(b"x")]
        ways[writes]()
        with refusal(EBADF):
            ways[not writes]()


def test_many_readers_or_one_writer(bucket):
    old = bucket().path / "old"
    with open(old), open(old), refusal(EPERM):
        open(old, "w")
    with open(old, "w"):
        for mode in "rw":
            with refusal(EPERM):
                open(old, mode)


@pytest.mark.parametrize(
    "profile, flags, code",
    [
        ("s3", 0, EPERM),
        ("s3", os.O_APPEND, EPERM),
        ("s3-no-flags", os.O_TRUNC, EPERM),
        ("s3", os.O_TRUNC | os.O_SYNC, EINVAL),
        ("s3", os.O_TRUNC | os.O_DSYNC, EINVAL),
    ],
)
def test_refused_opens_of_an_existing_file_even_if_it_is_empty(bucket, profile, flags, code):
    m = bucket(profile)
    (m.backing / "empty").touch()
    for name in ("old", "empty"):
        with refusal(code):
            os.open(m.path / name, os.O_WRONLY | flags)


def test_a_write_out_of_order_throws_the_upload_away(bucket):
    m = bucket()
    fd = os.open(m.path / "old", os.O_WRONLY | os.O_TRUNC)
    os.write(fd, b"new")
    for call in (lambda: os.pwrite(fd, b"x", 0), lambda: os.write(fd, b"x"), lambda: os.close(fd)):
        with refusal(EINVAL):
            call()
    assert (m.path / "old").read_bytes() == b"old"


def test_an_object_appears_when_fsync_ends_its_upload(bucket):
    m = bucket()
    with open(m.path / "old", "wb", 0) as old, open(m.path / "new", "wb", 0) as new:
        for file in (old, new):
            file.write(b"data")
        assert contents(m.backing) == {"old": b"old"}
        assert {entry.name: entry.stat().st_size for entry in os.scandir(m.path)} == {"old": 4, "new": 4}
        for file in (old, new):
            os.fsync(file)
        assert contents(m.backing) == {"old": b"data", "new": b"data"}
        with refusal(EIO):
            new.write(b"more")


def test_an_incremental_upload_goes_on_after_fsync(bucket):
    m = bucket("s3-express")
    with open(m.path / "old", "ab", 0) as file:
        file.write(b"1")
        os.fsync(file)
        file.write(b"2")
        assert contents(m.backing) == {"old": b"old1"}
    assert contents(m.backing) == {"old": b"old12"}


@pytest.mark.parametrize(
    "out_of_view, close, ends",
    [
        (False, lambda file: os.close(os.dup(file.fileno())), True),
        (False, close_in_a_child, False),
        (True, close_in_a_child, True),
    ],
)
def test_a_close_by_what_looks_like_the_opener_ends_the_upload(bucket, out_of_view, close, ends):
    m = bucket(out_of_view=out_of_view)
    stored = m.backing / "new"
    with opened(m.path / "new", NEW) as file:
        close(file)  # nothing is written yet
        file.write(b"1")
        close(file)
        assert stored.exists() == ends
        if ends:
            with refusal(EBADF):
                file.write(b"2")
        else:
            file.write(b"2")
    assert stored.read_bytes() == (b"1" if ends else b"12")


def test_an_empty_file_is_uploaded_after_close_has_returned(bucket):
    m = bucket(release_delay=1)
    stored = m.backing / "new"
    open(m.path / "new", "w").close()
    assert not stored.exists()
    with refusal(EPERM):
        (m.path / "new").unlink()
    assert eventually(stored.exists)
    (m.path / "new").unlink()


def test_the_next_open_takes_over_from_a_flushed_handle(bucket):
    m = bucket()
    with opened(m.path / "new", NEW) as writer, open(m.path / "old", "rb", 0) as reader:
        writer.write(b"data")
        for file in (writer, reader):
            close_in_a_child(file)
        assert (m.path / "new").read_bytes() == b"data"
        (m.path / "old").write_bytes(b"newer")
        for call in (lambda: writer.write(b"x"), reader.read):
            with refusal(EBADF):
                call()


def test_old_releases_refuse_that_open(bucket):
    new = bucket("s3-1.21", release_delay=1).path / "new"
    open(new, "w").close()
    with refusal(EPERM):
        open(new, "w")


def test_unlink_needs_its_flag_and_minds_only_writers(bucket):
    with refusal(EPERM):
        (bucket("s3-no-flags").path / "old").unlink()
    m = bucket()
    with open(m.path / "old"), open(m.path / "new", "w"):
        (m.path / "old").unlink()
        with refusal(EPERM):
            (m.path / "new").unlink()


def test_only_times_can_be_set_and_only_during_the_upload(bucket):
    new = bucket().path / "new"
    with open(new, "wb", 0) as file:
        file.write(b"data")
        file.truncate(1)
        new.chmod(0o700)
        os.utime(new, (1, 2))
    found = new.stat()
    assert (found.st_size, found.st_mode & 0o777, found.st_mtime) == (4, 0o644, 2)
    with refusal(EPERM):
        os.utime(new)


def test_a_folder_is_local_until_an_upload_and_then_goes_with_its_last_object(bucket):
    m = bucket()
    for name in ("run/1", "unused"):
        (m.path / name).mkdir(parents=True)
    assert (sorted(os.listdir(m.path)), os.listdir(m.backing)) == (["old", "run", "unused"], ["old"])
    (m.path / "unused").rmdir()
    with refusal(ENOTEMPTY):
        (m.path / "run").rmdir()
    (m.path / "run/1/file").write_bytes(b"data")
    with refusal(EPERM):
        (m.path / "run").rmdir()
    (m.path / "run/1/file").unlink()
    assert os.listdir(m.path) == ["old"]


def test_a_refused_rename_is_remembered(bucket):
    m = bucket()
    (m.path / "folder").mkdir()
    for name, code in (("folder", EPERM), ("old", ENOSYS), ("folder", ENOSYS)):
        with refusal(code):
            (m.path / name).rename(m.path / "new")


def test_express_renames_finished_files_without_the_right_to_delete(bucket):
    m = bucket("s3-express", unlink=EPERM, overwrite=EPERM)
    with open(m.path / "new", "w") as file:
        file.write("new")
        with refusal(EPERM):
            (m.path / "new").rename(m.path / "moved")
    with refusal(EEXIST):
        (m.path / "new").rename(m.path / "old")
    (m.path / "new").rename(m.path / "moved")
    assert contents(m.backing) == {"old": b"old", "moved": b"new"}


def test_a_file_that_another_host_has_replaced_is_stale(bucket, mount):
    m = bucket()
    with open(m.path / "old", "rb", 0) as reader:
        (mount("s3", backing=m.backing).path / "old").write_bytes(b"newer")
        for call in (lambda: os.fstat(reader.fileno()), lambda: reader.read(1)):
            with refusal(ESTALE):
                call()
        assert (m.path / "old").read_bytes() == b"newer"


@pytest.mark.parametrize("out_of_view", [False, True])
def test_what_a_job_can_see_of_the_mount(bucket, out_of_view):
    m = bucket(out_of_view=out_of_view)
    lines = [line.split()[:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    assert ["mountpoint-s3", str(m.path), "fuse"] in lines
    with open(m.path / "old") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "lock:" in Path(f"/proc/self/fdinfo/{file.fileno()}").read_text()
    commands = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    assert (f" {m.path} --allow-delete --allow-overwrite" in commands) != out_of_view


def test_read_only_credentials(bucket):
    m = bucket("s3-readonly")
    assert (m.path / "old").read_bytes() == b"old" and os.access(m.path, os.W_OK)
    for change in ((m.path / "new").touch, (m.path / "old").unlink):
        with refusal(EIO):
            change()

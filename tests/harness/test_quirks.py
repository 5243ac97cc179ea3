"""The models misbehave as their profiles say, where that is more than a refusal. fsshim plays no part here."""

import errno
import os
import time

import pytest

from support.waiting import eventually


def refusal(code):
    return pytest.raises(OSError, match=rf"\[Errno {code}\]")


def test_hdfs_shows_the_old_size_until_the_release_and_the_kernel_remembers_it(mount):
    m = mount("hdfs-defaults")
    with open(m.path / "file", "wb", buffering=0) as file:
        file.write(b"data")
        assert os.fstat(file.fileno()).st_size == 0
    fresh = mount("hdfs-defaults", backing=m.backing)
    assert [(each.path / "file").stat().st_size for each in (m, fresh)] == [0, 4]


def test_hdfs_opens_read_only_and_truncates_in_silence(mount):
    m = mount("hdfs-defaults")
    (m.backing / "file").write_bytes(b"data")
    with open(m.path / "file", "r+b", buffering=0) as file:
        assert file.read() == b"data"
        file.truncate(2)
        with refusal(errno.EINVAL):
            file.write(b"more")
    assert (m.backing / "file").read_bytes() == b"data"


def test_gcsfuse_remembers_sizes_and_missing_names(mount):
    m = mount("gcsfuse-defaults", negative_timeout=60)
    (m.backing / "file").touch()
    for _ in range(2):
        assert ((m.path / "file").stat().st_size, (m.path / "new").exists()) == (0, False)
        for name in ("file", "new"):
            (m.backing / name).write_bytes(b"data")


def test_gcsfuse_finds_another_hosts_rewrite_stale_until_a_listing(mount):
    m = mount("gcsfuse-defaults")
    (m.backing / "file").write_text("old")
    assert (m.path / "file").read_text() == "old"
    (m.backing / "file").write_text("newer")
    for mode in ("r", "w"):
        with refusal(errno.ESTALE), open(m.path / "file", mode) as file:
            file.read()
    os.listdir(m.path)
    (m.path / "file").write_text("ours")
    assert (m.path / "file").read_text() == "ours"


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.replace(path.parent.parent / "other", path)])
def test_nfs_keeps_an_open_file_under_another_name(mount, remove):
    m = mount("nfs-silly")
    (m.backing / "run").mkdir()
    for name in ("run/events", "other"):
        (m.backing / name).write_text(name)
    with open(m.path / "run/events") as reader:
        remove(m.path / "run/events")
        (silly,) = (m.path / "run").glob(".nfs*")
        with refusal(errno.EBUSY):
            silly.unlink()
        with refusal(errno.ENOTEMPTY):
            (m.path / "run").rmdir()
        assert reader.read() == "run/events"
    assert eventually(lambda: not silly.exists())


def test_a_rename_lags(mount):
    m = mount("rename-lag")
    for number in range(50):  # until one try is quick enough to tell
        folder, target = m.path / f"folder{number}", m.path / f"file{number}"
        folder.mkdir()
        (folder / "file").touch()
        started = time.monotonic()
        (folder / "file").rename(target)
        is_missing, is_busy = not target.exists(), False
        try:
            folder.rmdir()
        except OSError as error:
            is_busy = error.errno == errno.EBUSY
        if time.monotonic() - started < 0.3:
            break
    assert is_missing and is_busy
    assert eventually(target.exists)
    folder.rmdir()


@pytest.mark.parametrize("cure", [os.listdir, lambda folder: (folder / "other").touch()])
def test_a_missing_name_stays_missing(mount, cure):
    m = mount("negative-cache")
    for _ in range(2):
        assert not (m.path / "batch").exists()
        (m.backing / "batch").touch()
    cure(m.path)
    assert (m.path / "batch").exists()


def test_lustre_lists_an_attribute_that_cannot_be_set(mount):
    file = mount("lustre-xattr").path / "file"
    file.touch()
    assert "lustre.lov" in os.listxattr(file)
    with refusal(errno.EACCES):
        os.setxattr(file, "lustre.lov", os.getxattr(file, "lustre.lov"))


def test_drvfs_does_not_replace_a_file_with_no_write_bit(mount):
    m = mount("drvfs")
    for name in ("old", "new"):
        (m.path / name).touch(0o444)
    with refusal(errno.EACCES):
        (m.path / "new").replace(m.path / "old")
    (m.path / "old").chmod(0o644)
    (m.path / "new").replace(m.path / "old")

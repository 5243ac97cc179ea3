"""Mounts that cannot delete an open file, and that hear of a close only later."""

import errno

import pytest

from support.trees import contents, copies_in

IN_MOUNT = "import mmap, os, sys; os.chdir(sys.argv[1])\n"
REPLACE = IN_MOUNT + "os.replace('new', 'old')"


@pytest.fixture(params=["bindfs", "modelled"])
def m(request, mount):
    made = mount("bindfs") if request.param == "bindfs" else mount("azureml", unlink_open=errno.EROFS)
    for name in "old", "new":
        (made.backing / name).write_text(name)
    return made


def test_a_late_close_is_not_taken_for_a_mount_that_cannot_delete(mount, jobs):
    m = mount("sequential", unlink_open=errno.ENOSYS, release_delay=0.03, locks=errno.ENOLCK)
    code = """
        import fcntl, os, sys
        os.chdir(sys.argv[1])
        for name in "temporary", "file", "unwanted":
            with open(name, "w") as file:
                file.write(name)
        os.unlink("unwanted")
        os.replace("temporary", "file")
        with open("file", "r+") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            file.write("T")
    """
    assert jobs.run(code, m.path, shim=False, check=False).returncode == 1
    assert "could not" not in jobs.run(code, m.path).stderr
    assert contents(m.backing) == {"file": b"Temporary"}


def test_own_readers_keep_their_bytes(m, jobs):
    code = """
        import os, sys
        os.chdir(sys.argv[1])
        with open("old") as old, open("new") as new:
            os.replace("new", "old")
            with open("old") as again:
                os.unlink("old")
                print(old.read(), new.read(), again.read())
    """
    assert jobs.run(code, m.path).stdout.split() == ["old", "new", "new"]
    assert contents(m.backing) == {} and copies_in(jobs.scratch) == []


def test_a_target_that_another_process_reads_is_overwritten(m, jobs):
    with open(m.path / "old"):
        assert "its readers see it change" in jobs.run(REPLACE, m.path).stderr
    assert contents(m.backing) == {"old": b"new"}


def test_a_target_that_is_mapped_stays(m, jobs):
    mapping = "with open('old') as file: mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)\n"
    reader = jobs.start(IN_MOUNT + mapping + "print('mapped'); input(); print(mapped[:])", m.path, shim=False)
    reader.expect("mapped")
    assert "cannot delete or replace a file that is open" in jobs.run(REPLACE, m.path, check=False).stderr
    reader.send()
    assert "b'old'" in reader.finish().stdout
    assert contents(m.backing) == {"old": b"old", "new": b"new"}


def test_a_source_that_another_process_reads_is_refused_before_anything_is_touched(m, jobs):
    with open(m.path / "new"):
        assert "has it open" in jobs.run(REPLACE, m.path, check=False).stderr
    assert contents(m.backing) == {"old": b"old", "new": b"new"}

"""A file that is too large for scratch is left to the mount, which may be all that the job needs."""

import pytest

from support import supervised
from support.circumstances import SMALL_SCRATCH
from support.trees import contents

LARGE = b"0123456789abcdef" * (1 << 19)

ONLY_READING = """
    import os
    with open("large", "r+b") as file:
        file.seek(-6, os.SEEK_END)
        print(file.read(), len(open("large", "rb").read()))
    descriptor = os.open("large", os.O_RDWR | os.O_CREAT)
    print(os.pread(descriptor, 3, 1))
    with os.fdopen(descriptor, "r+b") as file:
        assert file.read(2) == b"01"
"""


@pytest.fixture
def with_large_file(mount):
    def make(profile):
        m = mount(profile)
        (m.backing / "large").write_bytes(LARGE)
        return m

    return make


@pytest.mark.parametrize("door", ["bare", "patches", "native"])
@pytest.mark.parametrize("profile", ["hdfs-defaults", "databricks"])
def test_it_can_be_opened_for_updating_and_read(with_large_file, jobs, profile, door):
    m = with_large_file(profile)
    if door == "native":
        done = supervised.unpatched(jobs, ONLY_READING, cwd=m.path, prefix=SMALL_SCRATCH)
    else:
        done = jobs.run(ONLY_READING, cwd=m.path, prefix=SMALL_SCRATCH, shim=door == "patches")
    assert done.stdout == f"b'abcdef' {len(LARGE)}\nb'123'\n"
    assert contents(m.backing) == {"large": LARGE}


@pytest.mark.parametrize("shim", [False, True])
def test_numpy_maps_it_in_its_default_mode(with_large_file, jobs, shim):
    m = with_large_file("hdfs-defaults")
    code = "import numpy; print(bytes(numpy.memmap('large')[-3:]))"
    assert jobs.run(code, cwd=m.path, prefix=SMALL_SCRATCH, shim=shim).stdout == "b'def'\n"
    assert contents(m.backing) == {"large": LARGE}


@pytest.mark.parametrize("shim", [False, True])
def test_it_can_be_added_to_where_the_mount_appends(with_large_file, jobs, shim):
    m = with_large_file("hdfs")
    code = """
        with open("large", "r+b", buffering=0) as file:
            file.seek(0, 2), file.write(b"one"), file.write(b"two")
    """
    jobs.run(code, cwd=m.path, prefix=SMALL_SCRATCH, shim=shim)
    assert contents(m.backing) == {"large": LARGE + b"onetwo"}


@pytest.mark.parametrize("shim", [False, True])
def test_it_can_be_renamed_while_it_is_written(with_large_file, jobs, shim):
    m = with_large_file("hdfs-defaults")
    code = """
        import os
        with open("large", "ab") as file:
            file.write(b"one"), file.flush()
            os.rename("large", "rotated")
            file.write(b"two")
    """
    jobs.run(code, cwd=m.path, prefix=SMALL_SCRATCH, shim=shim)
    assert contents(m.backing) == {"rotated": LARGE + b"onetwo"}


@pytest.mark.parametrize("change", ["write(b'new')", "truncate(5)"])
@pytest.mark.parametrize("profile", ["hdfs-defaults", "databricks"])
def test_a_change_that_the_mount_cannot_take_names_the_cause(with_large_file, jobs, profile, change):
    m = with_large_file(profile)
    done = jobs.run(f"with open('large', 'r+b') as file: file.{change}", cwd=m.path, prefix=SMALL_SCRATCH, check=False)
    failure = done.stderr.splitlines()[-1]
    assert done.returncode and "Errno 28" in failure and "FSSHIM_SCRATCH" in failure
    assert contents(m.backing) == {"large": LARGE}


@pytest.mark.parametrize("call", ["unlink('new')", "truncate('new', 0)", "replace('other', 'new')"])
@pytest.mark.parametrize("profile", ["healthy", "no-metadata"])
def test_a_mount_that_writes_in_place_needs_no_room_whatever_is_done_to_an_open_file(mount, jobs, profile, call):
    m = mount(profile)
    (m.backing / "other").write_text("other")
    code = f"""
        import os
        with open("new", "w+b") as file:
            os.{call}
            file.write(bytes(8 << 20)), file.seek(0)
            print(len(file.read()))
    """
    done = jobs.run(code, cwd=m.path, prefix=SMALL_SCRATCH)
    assert (done.stdout, done.stderr) == (f"{8 << 20}\n", "")

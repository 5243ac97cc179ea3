"""With the daemon out of view, nothing is guessed about its flags, and no process of ours ends the job's upload."""

import errno

import pytest

from support.trees import contents

EXPRESS = """
    import os

    with open("log", "a") as log:
        log.write("new\\n")
    with open("part", "w") as file:
        file.write("one")
        file.flush()
        os.fsync(file)
        file.write("two")
    os.rename("part", "whole")
"""


@pytest.mark.parametrize("overrides", [{}, {"unlink": errno.EPERM, "overwrite": errno.EPERM}], ids=["all", "no-delete"])
@pytest.mark.parametrize("shim", [False, True])
def test_s3_express_renames_and_appends(mount, jobs, shim, overrides):
    m = mount("s3-express", out_of_view=True, **overrides)
    (m.backing / "log").write_text("old\n")
    assert jobs.run(EXPRESS, cwd=m.path, shim=shim).stderr == ""
    stored = {name: data for name, data in contents(m.backing).items() if not (overrides and ".fsshim-probe" in name)}
    assert stored == {"log": b"old\nnew\n", "whole": b"onetwo"}


@pytest.mark.parametrize("other", ["the same", "nfs4", "nolocks-37"])
def test_an_open_upload_outlives_a_lock_and_a_staged_file(mount, jobs, other):
    m = mount("s3", out_of_view=True)
    other = m if other == "the same" else mount(other)
    (m.backing / "table").write_text("abc")
    code = """
        import fcntl, os, sys

        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        os.write(log, b"one")
        with open(sys.argv[1], "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.write(log, b"two")
        with open("table", "r+") as table:
            table.write("x")
            table.flush()
            os.write(log, b"three")
        os.close(log)
    """
    jobs.run(code, other.path / "lock", cwd=m.path)
    stored = contents(m.backing)
    assert (stored["log"], stored["table"]) == (b"onetwothree", b"xbc")

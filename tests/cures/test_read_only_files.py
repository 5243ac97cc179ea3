"""Windows, behind WSL's DrvFs, neither replaces nor deletes a file that has no write bit."""

import errno

import pytest

from support import supervised
from support.circumstances import AS_A_USER
from support.trees import contents

REPLACE = "import os; os.replace('cfg.new', 'cfg')"


@pytest.fixture
def m(mount):
    m = mount("drvfs", permissions=True)
    for name in ("cfg", "cfg.new", "other"):
        (m.backing / name).write_text(name)
        (m.backing / name).chmod(0o444)
    return m


@pytest.mark.parametrize("native", [False, True])
def test_it_is_replaced_or_deleted_at_once(m, jobs, native):
    assert "PermissionError" in jobs.run(REPLACE, cwd=m.path, shim=False, check=False).stderr
    (m.backing / "link").hardlink_to(m.backing / "cfg")
    m.reset()
    if native:
        done = supervised.shell(jobs, "mv -f cfg.new cfg; rm -f other", cwd=m.path)
    else:
        done = jobs.run(f"{REPLACE}; os.unlink('other')", cwd=m.path)
    assert "open elsewhere" not in done.stderr
    assert contents(m.backing) == {"cfg": b"cfg.new", "link": b"cfg"}
    assert {path.stat().st_mode & 0o777 for path in m.backing.iterdir()} == {0o444}
    assert native or m.counts["rename"] == 2


def test_a_folder_that_is_not_writable_still_refuses(m, jobs):
    before = contents(m.backing)
    m.backing.chmod(0o555)
    done = jobs.run(REPLACE, cwd=m.path, prefix=AS_A_USER, check=False)
    assert "[Errno 13] Permission denied: 'cfg.new'" in done.stderr and "fsshim:" not in done.stderr
    assert contents(m.backing) == before and (m.backing / "cfg").stat().st_mode & 0o777 == 0o444


def test_a_rename_that_fails_after_all_leaves_the_mode(m, jobs):
    m.fail(errno.ENOSPC, kinds="rename", path="cfg")
    assert f"[Errno {errno.ENOSPC}]" in jobs.run(REPLACE, cwd=m.path, check=False).stderr
    assert (m.backing / "cfg").stat().st_mode & 0o777 == 0o444

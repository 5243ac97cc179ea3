"""Where nothing can be deleted or overwritten, a file may exist only as a copy. Every way of asking sees it."""

import errno

import pytest

LOOK = """
import os, glob, pathlib
def look(name):
    entry, = [entry for entry in os.scandir("run") if entry.name == name]
    folder = os.open("run", os.O_RDONLY)
    assert os.path.exists(f"run/{name}") and os.access(f"run/{name}", os.R_OK | os.W_OK)
    assert not os.access(f"run/{name}", os.X_OK) and not os.access("run/other", os.F_OK)
    assert os.listdir("run") == os.listdir(folder) == [name] and os.listdir(b"run") == [name.encode()]
    assert glob.glob("run/*") == [entry.path] == [str(path) for path in pathlib.Path("run").iterdir()]
    assert [each.path for each in os.scandir(b"run/")] == [entry.path.encode()]
    assert [each.path for each in os.scandir(folder)] == [name]
    assert entry.is_file() and not entry.is_dir() and not entry.is_symlink() and isinstance(entry, os.DirEntry)
    assert entry.stat().st_size == os.stat(entry).st_size == 4
    try:
        os.rmdir("run")
    except OSError as error:
        print(error.errno)
"""


@pytest.mark.parametrize(
    "profile, overrides", [("s3-no-flags", {}), ("sequential-nodelete", {"overwrite": errno.EPERM})]
)
@pytest.mark.parametrize(
    "opening", ["open('run/log', 'a')", "open(os.open('run/log', os.O_RDWR | os.O_CREAT, 0o666), 'r+')"]
)
def test_all_agree_while_it_is_open(mount, jobs, profile, overrides, opening):
    m = mount(profile, **overrides)
    code = f"os.mkdir('run')\nwith {opening} as log:\n    print('row', file=log, flush=True); look('log')\nlook('log')"
    assert jobs.run(LOOK + code, cwd=m.path).stdout.split() == [str(errno.ENOTEMPTY)] * 2
    assert (m.backing / "run/log").read_bytes() == b"row\n"

"""What a killed job leaves on a mount is in nobody's way."""

import errno
import json
import os

import pytest

from support import supervised
from support.trees import contents

UPDATE = "with open('run/deep/file', 'r+b') as file: file.write(b'new' * 500_000)"
SPARE = "v1.0123456789ab.0123456789abcdef.0.part"


def kill_during_upload(m, jobs, kind, path, host):
    (m.backing / "run/deep").mkdir(parents=True)
    (m.backing / "run/deep/file").write_bytes(b"old")
    with m.pause(kinds=kind, path=path) as pause:
        job = jobs.start(UPDATE, cwd=m.path, host=host)
        pause.wait()
        job.kill()
    jobs.kill_everything(job)
    assert os.listdir(m.backing / "run/deep/.fsshim")


@pytest.mark.parametrize(
    "profile, kind, path, host",
    [("s3", "write", "*.part", None), ("s3", "create", "*.json", "gone"), ("hdfs", "write", "*.part", "gone")],
)
@pytest.mark.parametrize("how", ["rmtree", "rm -rf", "rename"])
def test_its_folder_can_be_removed_or_moved(mount, jobs, profile, kind, path, host, how):
    m = mount(profile)
    kill_during_upload(m, jobs, kind, path, host)
    if how == "rm -rf":
        supervised.shell(jobs, "rm -rf run", cwd=m.path)
    elif how == "rmtree":
        jobs.run("import shutil; shutil.rmtree('run')", cwd=m.path)
    else:
        jobs.run("import os, shutil; os.rename('run', 'moved'); shutil.rmtree('moved')", cwd=m.path)
    jobs.cli("recover")
    assert contents(m.backing) == {}


@pytest.mark.parametrize(
    "files",
    [
        {"notes.json": "the user's own"},
        {SPARE: "the only copy", "0123456789abcdef.json": json.dumps({"version": 2})},
    ],
)
def test_rmdir_deletes_nothing_that_may_matter(mount, jobs, files):
    m = mount("s3")
    work = m.backing / "run/.fsshim"
    work.mkdir(parents=True)
    for name, text in files.items():
        (work / name).write_text(text)
    assert f"[Errno {errno.ENOTEMPTY}]" in jobs.run("import os; os.rmdir('run')", cwd=m.path, check=False).stderr
    assert contents(work) == {name: text.encode() for name, text in files.items()}

"""`fsshim.stage` leaves on a mount what the same block leaves on a disk."""

import os

import pytest

from support.trees import contents, copies_in

PREPARE = """
import fsshim, os, pathlib, shutil, sys
os.chdir(sys.argv[1])
for name in "dataset/precious", "out/v1", "out/old/inner", "out/other", "model", "model.idx":
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    pathlib.Path(name).write_text(name)
for text, name in ("../dataset", "out/data"), ("v1", "out/latest"), (".", "out/self"):
    os.symlink(text, name)
with fsshim.stage(sys.argv[2]) as local:
    top = pathlib.Path(local)
    exec(sys.argv[3])
"""
BLOCKS = {
    "clear": ("out", "shutil.rmtree(top); top.mkdir(); (top / 'new').write_text('new')"),
    "read through links": ("out", "(top / 'sum').write_text((top / 'self/data/precious').read_text())"),
    "write through a link": ("out", "(top / 'latest').write_text('changed')"),
    "repoint": ("out", "(top / 'v2').write_text('2'); (top / 'latest').unlink(); (top / 'latest').symlink_to('v2')"),
    "link to file": ("out", "(top / 'latest').unlink(); (top / 'latest').write_text('own')"),
    "file to link": ("out", "(top / 'other').unlink(); (top / 'other').symlink_to('v1')"),
    "prune": ("out", "shutil.rmtree(top / 'old')"),
    "file to folder": ("out", "(top / 'v1').unlink(); (top / 'v1').mkdir(); (top / 'v1/a').write_text('a')"),
    "folder to file": ("out", "shutil.rmtree(top / 'old'); (top / 'old').write_text('file')"),
    "slash": ("out/", "pathlib.Path(local + 'a').write_text(top.name)"),
    "beside a folder": ("out", "pathlib.Path(local + '.tar').write_text('archive')"),
    "companion": ("model", "top.write_text('new'); print('more', file=open(local + '.idx', 'a'), flush=True)"),
}


def outline(top):
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (top / folder / name for name in folders + files):
            found[path.relative_to(top)] = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text()
    return found


def test_a_block_has_the_same_effect_as_on_a_disk(mount, jobs, tmp_path):
    m = mount("gcsfuse")
    for name, block in BLOCKS.items():
        for top in tmp_path, m.path:
            (top / name).mkdir()
            done = jobs.run(PREPARE, top / name, *block, shim=False)
        assert "works locally" in done.stderr
        assert outline(m.backing / name) == outline(tmp_path / name), name
    assert copies_in(jobs.scratch) == []


@pytest.mark.parametrize("links", ["native", "copy"])
def test_a_new_link_follows_the_setting_and_the_files_arrive_anyway(links, mount, jobs):
    m = mount("azureml")
    (m.backing / "latest").write_text("old")
    code = """
        import fsshim, os, pathlib, sys
        with fsshim.stage(sys.argv[1]) as local:
            os.unlink(f"{local}/latest")
            pathlib.Path(local, "v1").write_text("1")
            os.symlink("v1", f"{local}/latest")
    """
    done = jobs.run(code, m.path, env={"FSSHIM_LINKS": links}, check=links == "copy")
    assert contents(m.backing) == {"v1": b"1", "latest": b"1" if links == "copy" else b"old"}
    assert ("FSSHIM_LINKS=copy" in done.stderr) == (links == "native")


def test_a_companion_that_cannot_be_fetched_is_an_error(mount, jobs):
    m = mount("s3")
    (m.backing / "db").write_text("main")
    (m.backing / "db-wal").write_bytes(bytes(2 << 20))
    small_scratch = ["sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$FSSHIM_SCRATCH" && exec "$@"', "sh"]
    code = "import fsshim, sys\nwith fsshim.stage(sys.argv[1]): print('entered')"
    done = jobs.run(code, m.path / "db", host="a", prefix=small_scratch, check=False)
    assert "has no room" in done.stderr and not done.stdout

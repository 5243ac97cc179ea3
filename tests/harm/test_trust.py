"""What somebody else could have put in fsshim's way is not acted on."""

import json
import os

import pytest

from support.circumstances import NOBODY, require_root
from support.trees import contents
from support.waiting import eventually


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
@pytest.mark.parametrize("work", ["open('file', 'r+').write('new')", "os.replace('temporary', 'file')"])
def test_a_work_folder_that_is_a_link_is_not_followed(mount, jobs, profile, work):
    m = mount(profile)
    for folder in "run", "other":
        (m.backing / folder).mkdir()
    (m.backing / "run/.fsshim").symlink_to("../other")
    (m.backing / "run/file").write_text("old")
    (m.backing / "run/temporary").write_text("new")
    done = jobs.run(f"import os; {work}", cwd=m.path / "run", check=False)
    assert [change for change in m.log if change.path.startswith("other")] == []
    assert (m.backing / "run/file").read_text() == ("old" if done.returncode else "new"), done.stderr


@pytest.mark.parametrize("author", ["this user", "another user"])
def test_only_this_users_record_is_finished_by_a_listing(mount, jobs, author):
    require_root()
    m = mount("s3")
    work, private = m.backing / ".fsshim", m.backing / "private"
    work.mkdir()
    private.mkdir(0o755)
    spare = ".fsshim/v1.0123456789ab.0123456789abcdef.0.part"
    step = {"kind": "file", "source": spare, "target": "private/new", "new": [7, None, None], "old": None}
    (m.backing / spare).write_text("planted")
    (work / "0123456789abcdef.json").write_text(json.dumps({"version": 1, "locks": ["private/new"], "steps": [step]}))
    if author == "another user":
        for path in [work, *work.iterdir()]:
            os.chown(path, NOBODY, NOBODY)
    jobs.run("import os; os.listdir(); os.listdir('private'); os.path.exists('private/new')", cwd=m.path)
    assert contents(private) == ({"new": b"planted"} if author == "this user" else {})


def test_a_helper_imports_nothing_from_the_working_folder(mount, jobs, tmp_path):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    for name in "json fsshim select socket struct zlib typing contextlib threading sitecustomize".split():
        (jobs.cwd / f"{name}.py").write_text(f"open({str(tmp_path / name)!r}, 'w')")
    code = """
        import os, subprocess, sys

        outlive_the_job = f"while kill -0 {os.getpid()}; do sleep 0.1; done; echo new"
        with open(sys.argv[1], "a") as log:
            subprocess.Popen(["sh", "-c", outlive_the_job], stdout=log, stderr=subprocess.DEVNULL)
    """
    jobs.run(code, m.path / "log")
    eventually(lambda: contents(tmp_path) or contents(m.backing) == {"log": b"old\nnew\n"})
    assert contents(tmp_path) == {}
    assert contents(m.backing) == {"log": b"old\nnew\n"}

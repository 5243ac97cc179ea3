"""A job sees its own changes at once, and a name that it polls for soon after another host has made it."""

import os

import pytest

from support.real_jobs import PROGRAMS
from support.trees import contents

RENAMED = """
    import glob, os, pathlib, shutil, subprocess, sys

    def renamed(name):
        os.makedirs(f"{name}/writer-1")
        pathlib.Path(name, "writer-1/kernel.bin").write_text("code")
        os.replace(f"{name}/writer-1/kernel.bin", f"{name}/kernel.bin")
        return f"{name}/kernel.bin"

    os.chdir(sys.argv[1])
    path = renamed("key")
    os.removedirs("key/writer-1")
    assert open(path).read() == "code"
    assert open(renamed("open")).read() == "code"
    assert os.path.isfile(renamed("stat")) and os.access(renamed("access"), os.R_OK)
    assert glob.glob(renamed("glob"))
    os.chmod(renamed("chmod"), 0o600)
    os.rename(renamed("rename"), "rename/again")
    os.unlink(renamed("unlink"))
    assert subprocess.check_output(["cat", renamed("child")]) == b"code"
    os.rename("open", "folder")
    pathlib.Path("folder/more").write_text("more")
    os.rename("folder", "third")
    with open("third/more", "a") as file:
        file.write("more")
    os.rename("third", "last")
    os.chdir("last")
    os.chdir("..")
    assert sorted(os.listdir("last")) == ["kernel.bin", "more", "writer-1"]
    renamed("tree")
    shutil.rmtree("tree")
    assert not os.path.exists("unlink/kernel.bin") and not os.path.exists("rename/kernel.bin")
"""
POLLED = ["exists", "isfile", "access", "open", "below", "listdir"]


def test_a_renamed_name_is_there_at_once(mount, jobs):
    # A busy machine can outlast one lag, but hardly all of them.
    assert jobs.run(RENAMED, mount("rename-lag").path, shim=False, check=False).returncode == 1
    m = mount("rename-lag")
    jobs.run(RENAMED, m.path)
    files = {name for name, data in contents(m.backing).items() if data == b"code"}
    folders = ["key", "last", "stat", "access", "glob", "chmod", "child"]
    assert files == {"rename/again", *(f"{name}/kernel.bin" for name in folders)}


def test_a_name_that_another_process_took_is_missing(mount, jobs):
    m = mount("healthy")
    code = """
        import os, posix, sys
        os.chdir(sys.argv[1])
        for number in range(100):
            open("draft", "w").close()
            os.rename("draft", "request")
            posix.unlink("request")
            assert not os.path.exists("request")
    """
    assert jobs.run(code, m.path).stderr == ""
    assert m.counts["opendir"] < 50


@pytest.mark.parametrize("profile, options", [("negative-cache", {}), ("healthy", {"negative_timeout": 60})])
def test_polling_sees_another_hosts_name_and_writes_nothing(profile, options, mount, jobs):
    for shim, unseen in (False, 6), (True, 0):
        m = mount(profile, **options)
        for name in POLLED:
            (m.backing / name).mkdir()
        assert int(jobs.python(PROGRAMS / "polling.py", m.path, m.backing, shim=shim).stdout) == unseen
        assert m.log == []


def test_a_folder_that_goes_with_its_last_object_stays_for_the_job(mount, jobs):
    code = """
        import os, pathlib, shutil, sys

        def write(name):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            pathlib.Path(name).write_text("x")

        os.chdir(sys.argv[1])
        for name in "run/old/a/b/file", "run/old/c/file":
            write(name)
        shutil.rmtree("run/old")
        assert os.listdir("run") == []
        write("deleted/deep/first")
        os.unlink("deleted/deep/first")
        pathlib.Path("deleted/deep/second").write_text("x")
        write("logs/first")
        os.unlink("logs/first")
        with open("logs/second", "a") as log:
            log.write("x")
        write("from/file")
        os.mkdir("to")
        os.rename("from/file", "to/file")
        write("trees/a/sub/file")
        os.rename("trees/a", "moved")
        write("gone/file")
        os.unlink("gone/file")
        os.rmdir("gone")
        assert not os.path.exists("gone")
    """
    assert "FileNotFoundError" in jobs.run(code, mount("s3").path, shim=False, check=False).stderr
    m = mount("s3")
    jobs.run(code, m.path)
    assert {"run", "from", "trees"} < set(os.listdir(m.path))  # empty folders are the mount's, not the bucket's
    folders = "logs deleted deleted/deep to moved moved/sub".split()
    files = ["deleted/deep/second", "logs/second", "to/file", "moved/sub/file"]
    assert contents(m.backing) == {**dict.fromkeys(folders), **dict.fromkeys(files, b"x")}


@pytest.mark.parametrize(
    "work",
    [
        "open('file', 'w').write('x'); os.unlink('file'); assert not os.path.exists('file')",
        "file = open('file', 'w'); fcntl.flock(file, fcntl.LOCK_EX); fcntl.flock(file, fcntl.LOCK_UN)",
        "os.mkdir('inner'); os.rename('inner', 'moved'); os.rmdir('moved')",
        "open('file', 'w').write('x'); os.rename('file', '../file')",
    ],
)
def test_the_working_folder_stays_when_it_goes_from_the_bucket(mount, jobs, work):
    m = mount("s3")
    code = f"""
        import fcntl, os, subprocess
        os.mkdir("run")
        os.chdir("run")
        {work}
        subprocess.run(["sh", "-c", "echo x > by-child"], check=True)
        open("next", "w").write("x")
        print(os.getcwd())
    """
    assert jobs.run(code, cwd=m.path).stdout == f"{m.path}/run\n"
    assert {"next", "by-child"} <= set(os.listdir(m.backing / "run"))

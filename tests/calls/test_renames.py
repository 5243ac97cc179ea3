"""os.rename and os.replace, and pathlib and shutil through them."""

import errno
import os

import pytest

from support.trees import contents
from support.waiting import eventually

IN_MOUNT = "import os, sys; os.chdir(sys.argv[1])\n"
RENAMES = """
    import os, pathlib, shutil, sys
    os.chdir(sys.argv[1])
    for name in "a", "b":
        pathlib.Path(name).write_text(name)
    pathlib.Path("a").replace("b")
    os.makedirs("tree/sub/empty")
    shutil.move("b", "tree/sub/é ?#")
    assert open("tree/sub/é ?#").read() == "a"
    os.mkdir("final")
    os.rename(b"tree/", b"final")
    folder = os.open("final/sub", os.O_RDONLY)
    os.rename("é ?#", "../file", src_dir_fd=folder, dst_dir_fd=folder)
    assert open("final/file").read() == "a"
"""


@pytest.mark.parametrize("python", ["current", "old"])
@pytest.mark.parametrize("profile", ["hdfs", "azureml", "s3", "gcsfuse", "bindfs"])
def test_files_and_trees(profile, python, mount, jobs):
    assert jobs.run(RENAMES, mount(profile).path, shim=False, check=False, python=python).returncode == 1
    m = mount(profile)
    done = jobs.run(RENAMES, m.path, python=python)
    stored = m.path if profile == "s3" else m.backing  # a bucket holds no empty folder
    assert contents(stored) == {"final": None, "final/file": b"a", "final/sub": None, "final/sub/empty": None}
    assert done.stderr.count("copying and deleting") == 1


@pytest.mark.parametrize("profile", ["hdfs", "azureml", "s3", "gcsfuse"])
def test_errors_are_those_of_a_disk(profile, mount, jobs):
    code = """
        import itertools, os, shutil, sys
        os.chdir(sys.argv[1])
        names = ["missing", "file", "file/", "empty", "full", "full/.", "full/inner", "full/new", "no/parent", ""]
        for source, target in itertools.product(names, names):
            os.makedirs("case/empty")
            os.makedirs("case/full")
            os.chdir("case")
            for name in "file", "full/inner":
                with open(name, "w") as file:
                    file.write(name)
            try:
                os.rename(source, target)
            except OSError as error:
                print(error)
            print(source, target, sorted((top, sorted(files)) for top, _, files in os.walk(".")))
            os.chdir("..")
            shutil.rmtree("case")
    """
    on_mount = jobs.run(code, mount(profile).path).stdout
    assert on_mount.splitlines() == jobs.run(code, jobs.cwd, shim=False).stdout.splitlines()


def test_modes_and_times_survive(mount, jobs):
    m = mount("azureml")
    (m.backing / "a").write_text("a")
    os.chmod(m.backing / "a", 0o777)
    os.utime(m.backing / "a", (1e9, 1e9))
    jobs.run(IN_MOUNT + "os.rename('a', 'b')", m.path)
    found = os.stat(m.backing / "b")
    assert (found.st_mode & 0o777, found.st_mtime) == (0o777, 1e9)


@pytest.mark.parametrize("hosts", [[None] * 4, ["a", "a", "b", "b"]], ids=["one host", "two hosts"])
def test_of_several_that_rename_one_source_one_wins(hosts, mount, jobs):
    first = mount("azureml")
    views = {None: first, "a": first, "b": mount("azureml", backing=first.backing)}
    for number in range(15):
        (first.backing / f"task{number}").write_text(str(number))
    code = """
        import os, sys
        os.chdir(sys.argv[1])
        print("ready"); input()
        for number in range(15):
            try:
                os.rename(f"task{number}", f"{number}-taken-by-{sys.argv[2]}")
                print(f"{number}-taken-by-{sys.argv[2]}")
            except FileNotFoundError:
                pass
    """
    rivals = [jobs.start(code, views[host].path, n, host=host) for n, host in enumerate(hosts)]
    for rival in rivals:
        rival.expect("ready")
    for rival in rivals:
        rival.send()
    won = [name for rival in rivals for name in rival.finish().stdout.split()[1:]]
    assert sorted(int(name.partition("-")[0]) for name in won) == list(range(15))
    assert contents(first.backing) == {name: name.partition("-")[0].encode() for name in won}


def test_a_reader_waits_for_a_move_in_progress(mount, jobs):
    m = mount("azureml")
    (m.backing / "from").mkdir()
    (m.backing / "from" / "file").write_bytes(b"x" * (3 << 20))
    pause = m.pause(at=2, kinds="write", path="to/file")
    mover = jobs.start(IN_MOUNT + "os.rename('from', 'to')", m.path)
    pause.wait()
    reader = jobs.start(IN_MOUNT + "print('reading'); print(len(open('to/file', 'rb').read()))", m.path)
    reader.expect("reading")
    with pytest.raises(AssertionError, match="did not print"):
        reader.expect(timeout=1)
    pause.resume()
    assert int(reader.expect()) == 3 << 20
    mover.finish()


@pytest.mark.parametrize("profile", ["azureml", "s3", "gcsfuse", "rclone"])
def test_writes_follow_a_file_that_was_moved(profile, mount, jobs):
    m = mount(profile)
    code = """
        import ctypes, os, sys
        os.chdir(sys.argv[1])
        os.mkdir("run")
        log, raw = open("run/log", "w", buffering=1), os.open("run/raw", os.O_WRONLY | os.O_CREAT)
        native = ctypes.CDLL(None).creat(b"run/native", 0o666)
        log.write("before\\n"); os.write(raw, b"1"); os.write(native, b"a")
        os.rename("run", "done")
        log.write("after\\n"); os.write(raw, b"2"); os.write(native, b"b")
        log.close(); os.close(raw); os.close(native)
    """
    jobs.run(code, m.path)
    moved = {"done/log": b"before\nafter\n", "done/raw": b"12", "done/native": b"ab"}
    assert contents(m.backing) == {"done": None, **moved}


def test_a_native_rename_does_not_wait_for_an_upload_from_c(mount, jobs):
    m = mount("rclone")
    code = """
        import ctypes, os, sys
        os.chdir(sys.argv[1])
        native = ctypes.CDLL(None).creat(b"old", 0o666)
        os.write(native, b"1")
        os.rename("old", "new")
        assert os.listdir(sys.argv[2]) == ["new"] and open("new").read() == "1"
        os.write(native, b"2")
    """
    jobs.run(code, m.path, m.backing, timeout=30)
    assert contents(m.backing) == {"new": b"12"}


def test_a_file_that_another_process_writes_is_not_moved_from_under_it(mount, jobs):
    m = mount("azureml")
    writer = jobs.start(IN_MOUNT + "with open('log', 'w') as f: print('open'); input(); f.write('row')", m.path)
    writer.expect("open")
    assert f"process {writer.pid}" in jobs.run(IN_MOUNT + "os.rename('log', 'old')", m.path, check=False).stderr
    writer.send()
    writer.finish()
    assert contents(m.backing) == {"log": b"row"}


def test_a_rename_refused_for_a_reader_succeeds(mount, jobs):
    m = mount("flaky-rename")
    for name in "old", "new":
        (m.backing / name).write_text(name)
    code = IN_MOUNT + "os.replace('new', 'old')"
    with open(m.path / "old") as reader:
        assert "PermissionError" in jobs.run(code, m.path, shim=False, check=False).stderr
        jobs.run(code, m.path)
        assert reader.read() == "old"
    assert contents(m.backing) == {"old": b"new"}


def test_a_rename_that_is_busy_is_retried_for_a_while(mount, jobs):
    m = mount("healthy")
    (m.backing / "new").write_text("new")
    code = IN_MOUNT + "os.rename('new', 'old')"
    with m.fail(errno.EBUSY, kinds="rename", path="old", repeat=True):
        assert "Errno 16" in jobs.run(code, m.path, check=False).stderr
        job = jobs.start(code, m.path)
        assert eventually(lambda: "trying again" in job.stderr)
    job.finish()
    assert contents(m.backing) == {"old": b"new"}


def test_real_faults_stay_errors(mount, jobs):
    m = mount("gcsfuse")
    (m.backing / "tree").mkdir()
    (m.backing / "tree" / "file").write_text("x")
    code = """
        import os, resource, sys
        os.chdir(sys.argv[1])
        def attempt(source, target):
            try:
                os.rename(source, target)
            except OSError as error:
                print(error.errno)
        attempt("tree/file", "tree/other")
        attempt("tree/file", sys.argv[2])
        os.rename("tree", "moved")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        attempt("moved", "tree")
    """
    m.fail(errno.EIO, kinds="rename", path="tree/other")
    printed = jobs.run(code, m.path, jobs.cwd / "elsewhere").stdout.split()
    assert list(map(int, printed)) == [errno.EIO, errno.EXDEV, errno.EMFILE]
    assert contents(m.backing) == {"moved": None, "moved/file": b"x"}


@pytest.mark.parametrize(
    "profile, options, hint", [("azureml", {"read_only": True}, ""), ("s3-nodelete", {}, "delete")]
)
def test_where_no_copy_can_help_the_error_stands(profile, options, hint, mount, jobs):
    m = mount(profile, **options)
    (m.backing / "a").write_text("a")
    code = IN_MOUNT + "os.rename('a', 'b')"
    native, shimmed = (jobs.run(code, m.path, shim=on, check=False).stderr.splitlines()[-1] for on in (False, True))
    assert shimmed.startswith(native.partition(": 'a'")[0]) and hint in shimmed
    assert (m.backing / "a").exists() and not (m.backing / "b").exists()


def test_an_open_log_follows_a_move_that_fails_half_way(mount, jobs):
    m = mount("s3")
    for name in ("log", "log.1"):
        (m.backing / name).write_text(f"{name}\n")
    code = """
        import os
        with open("log", "a") as log:
            print("before", file=log, flush=True)
            try:
                os.replace("log", "log.1")
            except OSError as error:
                print(error)
            print("after", file=log)
    """
    m.fail(errno.ENOSPC, kinds="write", path="log.1")
    assert "half done" in jobs.run(code, cwd=m.path).stdout
    assert contents(m.backing) == {"log.1": b"log\nbefore\nafter\n"}


@pytest.mark.parametrize(
    "call, left",
    [
        ("os.rename('run', 'moved')", {"moved/log": b"before\nafter\n", "other": b"other"}),
        ("os.rename('run/log', 'moved')", {"moved": b"before\nafter\n", "other": b"other"}),
        ("os.replace('other', 'run/log')", {"run/log": b"other"}),
        ("shutil.rmtree('run')", {"other": b"other"}),
        ("os.truncate('run/log', 0)", {"run/log": b"after\n", "other": b"other"}),
    ],
)
def test_another_process_has_a_new_log_open(mount, jobs, call, left):
    m = mount("s3")
    (m.backing / "other").write_text("other")
    code = """
        import os
        os.mkdir("run")
        with open("run/log", "a") as log:
            print("before", file=log, flush=True)
            input("ready\\n")
            print("after", file=log)
    """
    writer = jobs.start(code, cwd=m.path)
    writer.expect("ready")
    jobs.run(f"import os, shutil; {call}", cwd=m.path)
    writer.send()
    writer.finish()
    assert {name: data for name, data in contents(m.backing).items() if data is not None} == left

"""Trapped calls give what a disk gives, publish when they should, and hold up no other."""

import errno
import os
import time

import pytest

from support import supervised
from support.supervised import PROGRAMS, UNPATCHED, Puppet
from support.trees import contents, copies_in
from support.waiting import eventually

COPIED_LINKS = {"FSSHIM_LINKS": "copy"}


@pytest.mark.parametrize("profile", ["s3", "databricks", "hdfs", "azureml", "rclone", "local"])
def test_calls_give_what_a_disk_gives(profile, mount, jobs, tmp_path):
    m = mount(profile) if profile != "local" else None
    wanted = jobs.python(PROGRAMS / "system_calls.py", shim=False, cwd=tmp_path).stdout
    done = supervised.run(
        jobs, *UNPATCHED, PROGRAMS / "system_calls.py", cwd=m and m.path, env=COPIED_LINKS, on_disks=not m
    )
    assert done.stdout == wanted, done.stderr
    assert contents(m.backing if m else jobs.cwd) == contents(tmp_path)
    assert copies_in(jobs.scratch) == []


def test_a_healthy_mount_behaves_as_without_the_supervisor(mount, jobs):
    plain, m = mount("healthy"), mount("healthy")
    wanted = jobs.python(PROGRAMS / "system_calls.py", shim=False, cwd=plain.path).stdout
    done = supervised.run(jobs, *UNPATCHED, PROGRAMS / "system_calls.py", cwd=m.path)
    assert (done.stdout, done.stderr) == (wanted, "")
    assert contents(m.backing) == contents(plain.backing)


@pytest.mark.parametrize("profile, command", [("s3", UNPATCHED), ("hdfs", ["python"])])
def test_random_operations_with_and_without_the_patches(profile, command, mount, jobs, tmp_path):
    m = mount(profile)
    supervised.run(jobs, *command, PROGRAMS / "random_operations.py", tmp_path, m.path, "1", "8")
    assert any(contents(tmp_path).values())
    assert contents(m.path) == contents(tmp_path)
    # A bucket has no empty folders.
    assert contents(m.backing).items() >= {item for item in contents(tmp_path).items() if item[1] is not None}


def test_a_working_folder_outlasts_its_last_file(mount, jobs):
    m = mount("s3")
    done = supervised.shell(jobs, "mkdir d; cd d; echo a > a; rm a; /bin/pwd; echo b > b; ls", cwd=m.path)
    assert done.stdout == f"{m.path}/d\nb\n"
    assert contents(m.backing) == {"d": None, "d/b": b"b\n"}


def test_reading_changes_nothing_on_the_mount(mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_text("data")
    assert supervised.shell(jobs, "ls -A; cat file; wc -c < file", cwd=m.path).stdout == "file\ndata4\n"
    assert m.log == []


def test_a_new_file_has_the_callers_umask(mount, jobs):
    m = mount("hdfs")
    supervised.shell(jobs, "umask 077; echo > private; umask 0; echo > public", cwd=m.path)
    assert [(m.backing / name).stat().st_mode & 0o777 for name in ("private", "public")] == [0o600, 0o666]


def test_appenders_lose_no_row_where_sizes_are_cached(mount, jobs):
    m = mount("hdfs-defaults")
    supervised.shell(
        jobs, "for a in 1 2 3 4; do for b in 1 2 3 4 5; do echo $a$b >> log; done & done; wait", cwd=m.path
    )
    assert len(set((m.backing / "log").read_text().split())) == 20


def test_when_a_copy_is_published(mount, jobs):
    m = mount("s3")
    stored = m.backing / "file"
    stored.write_text("old")
    puppet = Puppet(jobs, cwd=m.path)
    for step, wanted in [
        ("(f := os.open('file', os.O_RDWR)), os.pwrite(f, b'1', 0), os.close(f)", "1ld"),
        ("(f := os.open('file', os.O_RDWR)), (g := os.dup(f)), os.pwrite(f, b'2', 0), os.close(f)", "1ld"),
        ("os.fsync(g)", "2ld"),
        ("fcntl.lockf(g, fcntl.LOCK_EX, 1, 1), os.pwrite(g, b'3', 0), fcntl.lockf(g, fcntl.LOCK_UN, 1, 1)", "3ld"),
        ("bool(m := mmap.mmap(g, 0)), m.write(b'4'), m.flush(), m.close()", "4ld"),
        ("os.pwrite(g, b'5', 0), os.sync()", "5ld"),
    ]:
        assert "errno" not in str(puppet(step))
        assert stored.read_text() == wanted
    puppet("os.pwrite(g, b'6', 0), os.rename('file', 'moved')")
    assert contents(m.backing) == {"moved": b"6ld"}
    puppet("os.pwrite(g, b'7', 0), os.close(g)")
    assert eventually(lambda: copies_in(jobs.scratch) == [])
    assert contents(m.backing) == {"moved": b"7ld"}


def test_a_forked_childs_last_close_publishes(mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_text("old")
    code = """
        import os, sys
        file, (reading, writing) = os.open("file", os.O_RDWR), os.pipe()
        if os.fork():
            os.close(file), os.write(writing, b"."), os.wait()
        else:
            os.read(reading, 1), os.write(file, b"N"), os.close(file)
            print(open(sys.argv[1]).read())
    """
    assert supervised.unpatched(jobs, code, m.backing / "file", cwd=m.path).stdout == "Nld\n"


def test_an_open_with_no_descriptor_left_truncates_nothing(mount, jobs):
    m = mount("hdfs")
    (m.backing / "file").write_text("old")
    puppet = Puppet(jobs, cwd=m.path)
    puppet("(resource := __import__('resource')).setrlimit(resource.RLIMIT_NOFILE, (3, 3))")
    assert puppet("os.open('file', os.O_WRONLY | os.O_TRUNC)") == f"errno {errno.EMFILE}"
    assert contents(m.backing) == {"file": b"old"}


def test_an_open_file_is_published_although_scratch_was_cleaned(mount, jobs):
    m = mount("s3")
    supervised.shell(jobs, f"exec 3<> file; echo a >&3; rm -r {jobs.scratch}/*; echo b >&3", cwd=m.path)
    assert contents(m.backing) == {"file": b"a\nb\n"}


def test_a_failed_publish_is_an_error_of_close(mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_text("old")
    puppet = Puppet(jobs, cwd=m.path)
    puppet("(f := os.open('file', os.O_RDWR)), os.write(f, b'data')")
    with m.fail(errno.EDQUOT, kinds="write", repeat=True):
        assert puppet("os.close(f)") == f"errno {errno.EDQUOT}"
        assert puppet.job.finish(check=False).returncode == 74
    assert [path.read_bytes() for path in copies_in(jobs.scratch)] == [b"data"]


def test_a_slow_publish_and_a_blocked_lock_hold_up_no_other_call(mount, jobs):
    m = mount("s3")
    (m.backing / "slow").write_text("old")
    puppet = Puppet(jobs, cwd=m.path)
    puppet("(f := os.open('slow', os.O_RDWR)), os.write(f, b'slow')")
    puppet("(held := os.open('lock', os.O_RDWR | os.O_CREAT)), fcntl.flock(held, fcntl.LOCK_EX)")
    with m.pause(kinds="write", path="slow") as pause:
        puppet("threading.Thread(target=os.close, args=[f]).start()")
        pause.wait()
        waiter = "threading.Thread(target=fcntl.flock, args=[os.open('lock', 0), fcntl.LOCK_SH]).start()"
        puppet(f"[{waiter} for _ in range(20)]")
        assert puppet("os.system('echo a >> other; mv other renamed; flock free cat renamed > /dev/null')") == 0
        assert (m.backing / "renamed").read_text() == "a\n"
    puppet("os.close(held)")
    puppet.job.finish()
    assert (m.backing / "slow").read_text() == "slow"


def test_a_call_with_the_gil_in_hand_does_not_wait_for_ever_for_a_python_thread(mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_text("old ")
    code = """
        import ctypes, threading
        file = open("file", "a+b")
        file.write(b"data")
        closer = threading.Thread(target=file.close)
        closer.start()
        input(), print("calling")
        native = ctypes.PyDLL(None).open(b"file", 0)
        closer.join()
        print(open(native).read())
    """
    with m.pause(kinds="write", path="file") as pause:
        job = supervised.start(jobs, "python", jobs.script(code), cwd=m.path)
        pause.wait(120)
        job.send(), job.expect("calling")
        time.sleep(0.5)
    assert job.finish().stdout == "calling\nold data\n"


@pytest.mark.parametrize("claim", ["os.link(mine, name)", "rename_unless_taken(mine, name)"])
@pytest.mark.parametrize("profile", ["s3", "hdfs"])
def test_of_racing_callers_one_makes_the_name(profile, claim, mount, jobs):
    m = mount(profile)
    script = jobs.script(f"""
        import ctypes, os, sys
        libc = ctypes.CDLL(None, use_errno=True)
        def rename_unless_taken(old, new):
            if libc.renameat2(-100, old.encode(), -100, new.encode(), 1):
                raise OSError(ctypes.get_errno(), "")
        for name in map(str.strip, sys.stdin):
            with open(mine := name + sys.argv[1], "w") as file:
                file.write(sys.argv[1])
            try:
                {claim}
                print("won")
            except FileExistsError:
                print("lost")
    """)
    mounts = {"a": m, "b": mount(profile, backing=m.backing)}
    racers = {
        name: supervised.start(jobs, *UNPATCHED, script, name, cwd=mounts[name].path, host=name, env=COPIED_LINKS)
        for name in mounts
    }
    for version in "01234":
        for racer in racers.values():
            racer.send(version)
        winners = [name for name, racer in racers.items() if racer.expect() == "won"]
        assert winners == [(m.backing / version).read_text()]


def test_without_the_setting_a_link_is_refused_with_a_hint(mount, jobs):
    done = supervised.shell(jobs, "echo > a; ln a b", cwd=mount("s3").path, check=False)
    assert done.returncode == 1 and "FSSHIM_LINKS=copy" in done.stderr


@pytest.mark.parametrize("profile", ["s3", "azureml", "rclone"])
def test_python_still_streams_with_no_scratch(profile, mount, jobs):
    m = mount(profile)
    code = """
        import glob, os
        with open("streamed", "wb") as file:
            file.write(bytes(1 << 20))
            print(glob.glob(os.environ["FSSHIM_SCRATCH"] + "/*/copies/*/data/*"))
    """
    assert supervised.run(jobs, "python", jobs.script(code), cwd=m.path).stdout == "[]\n"
    assert contents(m.backing) == {"streamed": bytes(1 << 20)}


@pytest.mark.parametrize("profile", ["s3", "azureml", "nolocks-38", "healthy"])
def test_patched_libraries_and_native_code_share_one_copy(profile, mount, jobs):
    m = mount(profile)
    code = """
        import ctypes, fcntl, glob, os, sqlite3, subprocess
        import h5py
        def copies(name):
            return len({*map(os.path.realpath, glob.glob(f"{os.environ['FSSHIM_SCRATCH']}/*/copies/*/data/{name}"))})
        libc = ctypes.CDLL(None)
        with open("shared", "w+b", 0) as file:
            file.write(b"python"), file.seek(0), file.write(b"P")
            fcntl.lockf(file, fcntl.LOCK_EX, 1, 2), fcntl.flock(file, fcntl.LOCK_EX)
            assert subprocess.call(["flock", "-n", "shared", "true"]) == 1
            native = libc.open(b"shared", os.O_RDWR)
            assert libc.pwrite(native, b"N", 1, ctypes.c_long(5)) == 1 and copies("shared") <= 1
            assert file.read() == b"ythoN"
            libc.close(native)
        for value in (1, 2):
            with h5py.File("data.h5", "a") as file:
                file[str(value)] = value
                assert copies("data.h5") <= 1
            database = sqlite3.connect("rows.db")
            database.executescript(f"create table if not exists t (n); insert into t values ({value})")
            database.close()
    """
    supervised.run(jobs, "python", jobs.script(code), cwd=m.path, timeout=100)
    check = """
        import h5py, sqlite3
        print(list(h5py.File("data.h5")), *sqlite3.connect("rows.db").execute("select * from t"), *open("shared"))
    """
    assert jobs.run(check, shim=False, cwd=m.backing).stdout == "['1', '2'] (1,) (2,) PythoN\n"
    assert sorted(os.listdir(m.backing)) == ["data.h5", "rows.db", "shared"]


@pytest.mark.parametrize("kernel", ["this", "before 5.19"])
def test_signals_do_not_make_a_call_happen_twice(kernel, mount, jobs):
    m = mount("s3", latency=0.0)
    client = jobs.script("""
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        for name in "abcde":
            file = os.open("new", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            os.write(file, name.encode()), os.close(file), os.rename("new", name)
        os.unlink("a")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)
    launcher = f"""
        import sys
        from fsshim import cli
        from fsshim.native import seccomp
        if {kernel != "this"}:
            seccomp.WAIT_KILLABLE = 1 << 20  # a flag that the kernel does not know, as older ones do not know this one
        sys.exit(cli.main(["run", "--native", "--", *sys.argv[1:]]))
    """
    jobs.run(launcher, *UNPATCHED, client, shim=False, cwd=m.path)
    assert contents(m.backing) == {name: name.encode() for name in "bcde"}

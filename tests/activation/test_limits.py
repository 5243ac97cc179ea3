"""What a site can limit, and notices that harm no job."""

import os

import pytest

from support.trees import contents

RENAME_IN_EACH = """
    import fcntl, os, sys
    for folder in sys.argv[1:]:
        with open(folder + "/a", "w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                print(error.errno, end=" ")
        try:
            os.rename(folder + "/a", folder + "/b")
        except OSError as error:
            print(error.errno, end=" ")
"""
NOTICE = "os.chdir(sys.argv[1]); open('a', 'w').close(); os.rename('a', 'b')\n"


@pytest.mark.parametrize("door", ["patches", "supervisor"])
@pytest.mark.parametrize("setting", ["only", "skip", "both", "by a link"])
def test_a_mount_that_is_left_alone_is_never_probed(setting, door, mount, jobs):
    served, other = mount("azureml", locks=38), mount("azureml", locks=38)
    (jobs.cwd / "link").symlink_to(served.path)
    env = {
        "only": {"FSSHIM_MOUNTS": f"/nowhere, {served.path}/run 1/"},
        "skip": {"FSSHIM_SKIP_MOUNTS": other.path, "FSSHIM_ASSUME": f"{other.path}=no-rename"},
        "both": {"FSSHIM_MOUNTS": served.path.parent, "FSSHIM_SKIP_MOUNTS": other.path},
        "by a link": {"FSSHIM_MOUNTS": "link"},
    }[setting]
    words = [jobs.script(RENAME_IN_EACH), other.path, served.path]
    if door == "supervisor":
        words = ["-m", "fsshim", "run", "--native", "--", "python", "-I", "-S", *words]
    assert jobs.python(*words, env=env, shim=door == "patches").stdout == "38 30 "
    assert (contents(served.backing), contents(other.backing)) == ({"b": b""}, {"a": b""})
    assert {change.path for change in other.log} == {"a"}


def test_the_doctor_sends_nothing_to_a_mount_that_is_left_alone(mount, jobs):
    m = mount("azureml")
    m.reset()
    done = jobs.cli("doctor", m.path / "out", env={"FSSHIM_SKIP_MOUNTS": m.path})
    assert f"leave {m.path} alone" in done.stdout and "should work" not in done.stdout and not +m.counts


def test_the_room_in_scratch_is_what_is_left_of_the_limit(jobs):
    code = """
        import os
        from fsshim.filesystem import scratch
        path = scratch.folder("copies") + "/data"
        print(scratch.free_bytes() >> 20)
        for size in 3, 9:
            with open(path, "wb") as file:
                file.write(os.urandom(size << 20))
            os.link(path, path + "2") if size == 3 else None
            print(scratch.free_bytes() >> 20)
        os.unlink(path), os.unlink(path + "2")
        print(scratch.free_bytes() >> 20)
    """
    assert jobs.run(code, env={"FSSHIM_SCRATCH_LIMIT": "4.5M"}).stdout.split() == ["4", "1", "0", "4"]


@pytest.mark.parametrize("name", ["FSSHIM", "FSSHIM_MOUNTS", "FSSHIM_SCRATCH_LIMIT", "FSSHIM_LOG_DIR"])
def test_a_wrong_setting_gets_one_line_for_the_whole_job(name, jobs):
    code = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)'])"
    done = jobs.cli("run", "--", "python", "-c", code, env={name: "s3://wrong"})
    assert done.stdout == "1\n" and done.stderr.count("\n") == 1 and f"{name}='s3://wrong'" in done.stderr


@pytest.mark.parametrize("maker", ["os.pipe()", "[end.detach() for end in socket.socketpair()]"])
@pytest.mark.parametrize("reader", ["gone", "asleep"])
def test_a_notice_that_nobody_reads_neither_kills_nor_blocks(maker, reader, mount, jobs):
    code = f"""
import contextlib, os, signal, socket, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
reading, writing = {maker}
os.dup2(writing, 2)
os.set_blocking(2, False)
with contextlib.suppress(BlockingIOError):
    while {reader == "asleep"}:
        os.write(2, bytes(4096))
os.set_blocking(2, True)
{"os.close(reading)" * (reader == "gone")}
{NOTICE}
print(signal.sigpending(), signal.pthread_sigmask(signal.SIG_BLOCK, []), os.get_blocking(2))
"""
    m = mount("azureml")
    assert jobs.run(code, m.path).stdout == "set() set() True\n" and os.listdir(m.backing) == ["b"]


@pytest.mark.parametrize(
    "step, is_stderr",
    [
        ("os.close(2); assert ctypes.CDLL(None).creat(b'file', 0o600) == 2", False),
        ("os.close(2); assert os.open('file', os.O_WRONLY | os.O_CREAT) == 2", False),
        ("file = open('file', 'w'); os.dup2(file.fileno(), 2); file.close()", True),
    ],
)
def test_a_notice_goes_to_descriptor_2_only_while_that_is_standard_error(step, is_stderr, mount, jobs):
    jobs.run(f"import ctypes, os, sys\n{step}\n{NOTICE}", mount("azureml").path)
    assert ("fsshim:" in (jobs.cwd / "file").read_text()) == is_stderr


def test_a_job_keeps_within_the_limit_on_scratch(mount, jobs):
    m = mount("databricks")
    for number in range(6):
        (m.backing / f"log{number}").write_bytes(bytes(1 << 20))
    code = """
        import os, sys
        from fsshim.filesystem import scratch
        for number in range(6):
            with open(f"{sys.argv[1]}/log{number}", "r+b") as file:
                file.write(b"row")
                assert scratch.free_bytes()
    """
    jobs.run(code, m.path, env={"FSSHIM_SCRATCH_LIMIT": "2.5M"})
    assert {(data[:3], len(data)) for data in contents(m.backing).values()} == {(b"row", 1 << 20)}

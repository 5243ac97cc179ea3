"""A native writer stays on the mount for as long as the mount can take its calls, and only then moves to a copy."""

import errno
import shutil
import subprocess

import pytest

from support import supervised
from support.supervised import Puppet
from support.trees import contents, copies_in
from support.waiting import eventually

ROWS = b"".join(b"%d\n" % row for row in range(9))
LOGGERS = {
    "creat": "{client} log creat creat",
    "append": "{client} log append append",
    "both": "{client} log both both",
    "pwrite": "{client} log pwrite pwrite",
    "redirected": "{client} log - creat > redirected",
    "shell": "(exec 4> shell; for row in 0 1 2 3 4 5 6 7 8; do echo $row >&4; done; echo written >&3; sleep 600)",
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return supervised.static_client(tmp_path_factory.mktemp("client"))


@pytest.mark.parametrize("profile, in_a_pod", [("s3", False), ("s3", True), ("databricks", False)])
def test_new_logs_survive_sigkill_to_everything(profile, in_a_pod, client, mount, jobs):
    m = mount(profile, out_of_view=in_a_pod)
    # In a pod the shell's second redirection would end the upload, with no fsshim too.
    names = [name for name in LOGGERS if not (in_a_pod and name == "shell")]
    script = "exec 3>&1; " + " & ".join(LOGGERS[name].format(client=client) for name in names) + " & wait"
    job = supervised.start(jobs, "bash", "-c", script, cwd=m.path, prefix=supervised.IN_A_CONTAINER)
    for _ in names:
        job.expect("written", timeout=60)
    assert copies_in(jobs.scratch) == []
    job.kill(), job.finish(check=False)
    shutil.rmtree(jobs.scratch)
    assert eventually(lambda: contents(m.backing) == dict.fromkeys(names, ROWS)), contents(m.backing)


@pytest.mark.parametrize("profile", ["hdfs-defaults", "databricks"])
def test_an_empty_file_is_written_like_a_new_one(profile, mount, jobs):
    m = mount(profile)
    (m.backing / "file").touch()
    assert Puppet(jobs, cwd=m.path)("os.write(os.open('file', os.O_RDWR), b'row')") == 3
    assert copies_in(jobs.scratch) == [] and contents(m.backing) == {"file": b"row"}


GOING_BACK = {
    "seek": "os.lseek(f, 1, 0), os.write(f, b'X')",
    "pwrite": "os.pwrite(f, b'X', 1), os.write(f, b'!')",
    "pwrites": "os.pwrite(f, b'ef', 4), os.pwrite(f, b'X', 1), os.write(f, b'!')",
    "pwritev": "os.pwritev(f, [b'X', b'Y'], 1)",
    "hole": "os.lseek(f, 3, 2), os.write(f, b'!')",
    "pread": "os.pread(f, 9, 1), os.read(f, 9), os.write(f, b'!')",
    "truncate": "os.ftruncate(f, 2)",
    "allocate": "os.posix_fallocate(f, 0, 6)",
    "map": "(m := mmap.mmap(f, 0)).write(b'X'), m.close()",
    "fsync": "os.fsync(f), os.write(f, b'!')",
    "dup": "os.lseek(g := os.dup(f), 1, 0), os.write(g, b'X'), os.close(g), os.write(f, b'Y')",
    "dup2": "os.dup2(f, 40), os.pread(40, 9, 0), os.close(40)",
    "reopen": "os.read(g := os.open('reopen', 0), 9), os.close(g), os.write(f, b'!')",
    "inode": "os.fstat(f)[1:3] == os.stat('inode')[1:3] == (os.pwrite(f, b'X', 1) and os.fstat(f)[1:3])"
    " == os.stat('inode')[1:3] == os.fstat(g := os.open('inode', 0))[1:3], os.close(g)",
    "stat": "os.stat('stat').st_size",
    "rename": "os.rename('rename', 'renamed'), os.write(f, b'!')",
    "unlink": "os.unlink('unlink'), os.write(f, b'!'), os.pread(f, 9, 0)",
    "child": "os.waitpid(os.fork() or os._exit(0 * os.pwrite(f, b'X', 1)), 0)[1], os.write(f, b'!')",
}


@pytest.mark.parametrize("profile", ["s3", "databricks", "hdfs-defaults", "azureml", "alluxio", "rclone"])
def test_going_back_in_a_new_file_gives_what_a_disk_gives(profile, mount, jobs, tmp_path):
    m = mount(profile)
    disk, ours = Puppet(jobs, "plain", cwd=tmp_path), Puppet(jobs, cwd=m.path)
    for name, steps in GOING_BACK.items():
        whole = f"(f := os.open({name!r}, os.O_RDWR | os.O_CREAT)) > 0, os.write(f, b'abcd'), {steps}, os.close(f)"
        assert ours(whole) == disk(whole), (name, ours.job.stderr)
    ours.job.finish()
    assert contents(m.backing) == contents(tmp_path)
    assert copies_in(jobs.scratch) == []


SCRIPT = """
    : > empty; echo row >> empty
    touch gone; rm gone
    : > nothing; cat nothing
    { echo a; /bin/echo b; echo d; /bin/echo e; } > group
    { /bin/echo a; echo b; } > child-first
    { printf abcd; printf X | dd seek=0 oflag=seek_bytes conv=notrunc status=none; echo; } > seeker
    for writer in 1 2 3; do echo row >> shared & done; wait
    /bin/echo first > read-next; cat read-next >> both 2>> both
"""


@pytest.mark.parametrize("shell", ["dash", "bash"])
@pytest.mark.parametrize("profile, in_a_pod", [("s3", False), ("s3-1.21", True), ("rclone", False)])
def test_a_shells_redirections(profile, in_a_pod, shell, mount, jobs, tmp_path):
    m = mount(profile, out_of_view=True) if in_a_pod else mount(profile)
    script = SCRIPT if in_a_pod else SCRIPT + "exec 4> numbered; echo a >&4; echo b >&4"
    subprocess.run([shell, "-ec", script], cwd=tmp_path, check=True)
    done = supervised.run(jobs, shell, "-ec", script, cwd=m.path)
    assert contents(m.backing) == contents(tmp_path), done.stderr


def test_two_processes_append_to_one_new_log(mount, jobs):
    code = """
        import os, subprocess
        with open("log", "a+", 1) as log:
            print("first", file=log)
            subprocess.run("echo second >> log", shell=True, check=True)
            print("third", file=log)
            print(os.stat("log").st_size)
    """
    for m in (mount("s3"), mount("databricks")):
        assert supervised.unpatched(jobs, code, cwd=m.path).stdout == "19\n"
        assert contents(m.backing) == {"log": b"first\nsecond\nthird\n"}


def test_an_upload_that_fails_is_an_error_of_close_or_of_the_job(mount, jobs):
    m = mount("s3")
    puppet = Puppet(jobs, cwd=m.path)
    puppet("(f := os.open('file', os.O_WRONLY | os.O_CREAT)), os.write(f, b'data')")
    with m.fail(errno.EDQUOT, kinds="flush", path="file", repeat=True):
        assert puppet("os.close(f)") == f"errno {errno.EDQUOT}"
    with m.fail(errno.EDQUOT, kinds="flush", path="other", repeat=True):
        puppet("os.write(os.open('other', os.O_WRONLY | os.O_CREAT), b'data')")
        done = puppet.job.finish(check=False)
    assert done.returncode == 74 and "other was not stored" in done.stderr


@pytest.mark.parametrize("profile, access", [("azureml", "O_WRONLY"), ("azureml", "O_RDWR"), ("direct-io", "O_RDWR")])
def test_two_hosts_write_their_own_slices(profile, access, mount, jobs):
    m = mount(profile)
    (m.backing / "file").write_text("....")
    hosts = [
        Puppet(jobs, cwd=seen.path, host=name) for name, seen in (("a", m), ("b", mount(profile, backing=m.backing)))
    ]
    for at, host in enumerate(hosts):
        host(f"(f := os.open('file', os.{access})), os.pwrite(f, b'{at}{at}', {2 * at})")
    for host in hosts:
        assert host("os.close(f)") is None
        host.job.finish()
    assert contents(m.backing) == {"file": b"0011"}


@pytest.mark.parametrize("profile", ["azureml", "s3", "direct-io"])
def test_a_mapping_of_a_descriptor_for_appending_is_saved(profile, mount, jobs):
    m = mount(profile)
    (m.backing / "file").write_text("abcd")
    puppet = Puppet(jobs, cwd=m.path)
    assert puppet("(m := mmap.mmap(os.open('file', os.O_RDWR | os.O_APPEND), 0)).write(b'X'), m.flush()") == (1, None)
    assert (m.backing / "file").read_text() == "Xbcd"
    puppet("m.write(b'Y')"), puppet.job.finish()
    assert contents(m.backing) == {"file": b"XYcd"}


def test_a_program_that_cannot_be_run_gets_a_hint(mount, jobs):
    done = supervised.shell(jobs, "echo true > script; chmod +x script; ./script", cwd=mount("s3").path, check=False)
    assert done.returncode == 126 and "keeps no execute bits" in done.stderr

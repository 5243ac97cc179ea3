"""`fsshim recover` and `fsshim run`. test_nothing_lost.py has the kills at every step."""

import errno
import json
import os
import signal
import textwrap

import pytest

from support.logs import SPENT, WITHOUT_KEEPER
from support.trees import contents, copies_in

IN_MOUNT = "import os, sys; os.chdir(sys.argv[1])\n"
OLD, NEW = b"o" * (3 << 20), b"n" * (3 << 20)
UPDATE = WITHOUT_KEEPER + IN_MOUNT + "with open('file', 'r+b') as file: file.write(b'n' * (3 << 20))"
SHORT_LEASE = {"FSSHIM_LEASE": "1"}


def kill_in_mid_copy(m, jobs, **options):
    (m.backing / "file").write_bytes(OLD)
    jobs.run(UPDATE, m.path, check=False, on_start=lambda job: m.kill(job, 2, kinds="write", path="file"), **options)
    assert (m.backing / "file").read_bytes() not in (OLD, NEW)


def test_a_dry_run_changes_nothing_and_a_second_run_finds_nothing(mount, jobs):
    m = mount("s3")
    kill_in_mid_copy(m, jobs)
    before = contents(m.backing)
    assert "would be finished" in jobs.cli("recover", m.path, "--dry-run").stdout
    assert "would be finished" in jobs.cli("recover", "--dry-run").stdout
    assert contents(m.backing) == before
    assert "finished" in jobs.cli("recover", m.path / "file").stdout
    jobs.cli("recover", m.path)
    assert contents(m.backing) == {"file": NEW}
    assert jobs.cli("recover", m.path).stdout == "nothing to recover\n"


def test_recovery_can_itself_be_killed_and_repeated(mount, jobs):
    m = mount("s3")
    kill_in_mid_copy(m, jobs)
    for step in range(1, 100):
        done = jobs.cli("recover", m.path, check=False, on_start=lambda job, at=step: m.kill(job, at, after=True))
        assert NEW in contents(m.backing).values()
        if done.returncode == 0:
            break
    assert step > 3 and contents(m.backing) == {"file": NEW}


@pytest.mark.parametrize("how", ["command", "command on the file", "restarted job"])
def test_another_host_recovers_with_the_first_one_gone(how, mount, jobs):
    first = mount("s3")
    second = mount("s3", backing=first.backing)
    kill_in_mid_copy(first, jobs, host="a", env={"FSSHIM_LEASE": "4"})  # it has not run out when recovery starts
    if how.startswith("command"):
        path = second.path / "file" if how.endswith("file") else second.path
        assert "finished" in jobs.cli("recover", path, host="b", env=SHORT_LEASE).stdout
    else:
        jobs.run(IN_MOUNT + "assert open('file', 'rb').read() == b'n' * (3 << 20)", second.path, host="b")
    assert contents(first.backing) == {"file": NEW}


@pytest.mark.parametrize("host", [None, "b"])
@pytest.mark.parametrize("path", ["file", "*.part"])
def test_a_live_writer_is_left_alone(path, host, mount, jobs):
    first = mount("sequential")  # on S3, another host cannot see an upload
    (first.backing / "file").write_bytes(OLD)
    pause = first.pause(2, kinds="write", path=path)
    writer = jobs.start(UPDATE, first.path, env={"FSSHIM_LEASE": "5"})
    pause.wait()
    view = mount("sequential", backing=first.backing) if host else first
    assert "in progress" in jobs.cli("recover", view.path, host=host, env=SHORT_LEASE).stdout
    assert "in progress" in jobs.cli("recover").stdout
    pause.resume()
    writer.finish()
    assert contents(first.backing) == {"file": NEW}


def test_newer_data_is_never_overwritten(mount, jobs):
    m = mount("s3")
    kill_in_mid_copy(m, jobs)
    (m.backing / "file").write_bytes(b"written since, without fsshim")
    assert "kept both" in jobs.cli("recover", m.path).stdout
    jobs.cli("recover")
    assert (m.backing / "file").read_bytes() == b"written since, without fsshim"
    assert {data for name, data in contents(m.backing).items() if name != "file"} == {NEW}


def test_a_half_written_new_file_loses_its_name(mount, jobs):
    m = mount("s3")
    code = IN_MOUNT + "import fsshim\nwith fsshim.stage('file') as local: open(local, 'wb').write(b'n' * (3 << 20))"
    jobs.run(code, m.path, check=False, on_start=lambda job: m.kill(job, 2, kinds="write", path="file"))
    assert "rolled back" in jobs.cli("recover", m.path).stdout and not (m.backing / "file").exists()
    jobs.cli("recover")
    assert (m.backing / "file").read_bytes() == NEW


def record(source="spare", target="file", **changes):
    step = {"kind": "file", "source": source, "target": target, "new": [1, None, None], "old": None}
    return json.dumps({"version": 1, "locks": ["file"], "steps": [step], **changes})


@pytest.mark.parametrize(
    "text, reason",
    [
        (record()[:-9], "damaged"),
        ("[]", "damaged"),
        (record(steps=[{"kind": "file"}]), "damaged"),
        (record(target=7), "damaged"),
        (record(version=2), "newer"),
        (record(source="../secret"), "outside"),
        (record(target="/etc/file"), "outside"),
        (record(source="link/secret"), "outside"),
        (record(source="link"), "outside"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_reported_and_left(text, reason, mount, jobs):
    m = mount("azureml")
    (m.backing / "shared" / ".fsshim").mkdir(parents=True)
    (m.backing / "shared" / ".fsshim" / "1.json").write_text(text)
    (m.backing / "shared" / "link").symlink_to("..")
    for name in "secret", "shared/spare":
        (m.backing / name).write_text("s")
    before = contents(m.backing)
    done = jobs.cli("recover", m.path, check=False)
    assert done.returncode == 1 and "left alone" in done.stdout and reason in done.stdout
    reader = jobs.run(IN_MOUNT + "print(os.path.exists('shared/file'), open('shared/spare').read())", m.path)
    assert reader.stdout == "False s\n" and reason in reader.stderr
    assert contents(m.backing) == before


def test_an_update_that_was_cut_short_is_not_passed_off_as_good(mount, jobs):
    m = mount("hdfs")
    (m.backing / "file").write_text("old")
    code = IN_MOUNT + "file = open('file', 'r+b', 0); file.write(b'n'); os.kill(os.getpid(), 9)"
    jobs.run(code, m.path, check=False)
    done = jobs.cli("recover", check=False)
    assert done.returncode == 1 and str(copies_in(jobs.scratch)[0]) in done.stdout
    assert jobs.run(IN_MOUNT + "print(open('file').read())", m.path).stdout == "old\n"
    for _ in range(12):  # a job in a crash loop
        jobs.run(code, m.path, check=False)
    assert len(copies_in(jobs.scratch)) <= 9 and contents(m.backing) == {"file": b"old"}


APPENDER = WITHOUT_KEEPER + textwrap.dedent(SPENT) + IN_MOUNT
APPENDER += "for row in '123':\n with open('log', 'a') as log: log.write(row)\nprint(os.getpid()); input()"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_run_recovers_after_its_child_is_killed(number, mount, jobs):
    m = mount("s3")
    runner = jobs.start_python("-m", "fsshim", "run", "--", "python", jobs.script(APPENDER), m.path, shim=False)
    child = int(runner.expect())
    runner.terminate() if number == signal.SIGTERM else os.kill(child, number)
    assert runner.wait() == 128 + number
    assert contents(m.backing) == {"log": b"123"} and copies_in(jobs.scratch) == []


def test_a_restarted_job_can_make_the_folder_that_was_being_moved(mount, jobs):
    m = mount("azureml")
    code = "os.makedirs('tmp', exist_ok=True); open('tmp/w', 'w').close(); os.rename('tmp', sys.argv[2])"
    jobs.run(
        IN_MOUNT + code, m.path, "one", check=False, on_start=lambda job: m.kill(job, kinds="create", path="one/w")
    )
    jobs.run(IN_MOUNT + code, m.path, "two")
    assert contents(m.backing) == {"one": None, "one/w": b"", "two": None, "two/w": b""}


def test_of_several_failed_publishes_the_newest_gets_the_name(mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_text("0")
    with m.fail(errno.ENOSPC, kinds="write", path="*.part", repeat=True):
        for version in "12":
            jobs.run(IN_MOUNT + f"with open('file', 'r+') as file: file.write({version!r})", m.path, check=False)
    jobs.cli("recover")
    assert (m.backing / "file").read_text() == "2" and sorted(contents(m.backing).values()) == [b"1", b"2"]


def test_a_restarted_job_carries_on_its_log(mount, jobs):
    m = mount("s3")
    job = jobs.start(APPENDER, m.path)
    job.expect()
    job.kill()
    job.wait()
    jobs.run(IN_MOUNT + "with open('log', 'a') as log: log.write('4')", m.path)
    assert contents(m.backing) == {"log": b"1234"}


def test_run_passes_each_signal_on_once(jobs):
    child = """
        import signal
        numbers = {signal.SIGINT, signal.SIGXCPU, signal.SIGRTMIN, signal.SIGTERM}
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready")
        while (number := signal.sigwait(numbers)) != signal.SIGTERM:
            print(int(number))
    """
    code = """
        import os, pty, signal, sys
        runner, terminal = pty.fork()
        if not runner:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts background jobs with it ignored
            os.execvp("python", ["python", "-m", "fsshim", "run", "--", "python", sys.argv[1]])
        screen = open(terminal)
        screen.readline()
        for number in None, signal.SIGXCPU, signal.SIGINT, signal.SIGRTMIN:
            os.kill(runner, number) if number else os.write(terminal, b"\\x03")
            print(screen.readline().replace("^C", "").strip())
        os.kill(runner, signal.SIGTERM)
        print(os.waitpid(runner, 0)[1])
    """
    printed = jobs.run(code, jobs.script(child), shim=False, timeout=30).stdout.split()
    assert list(map(int, printed)) == [signal.SIGINT, signal.SIGXCPU, signal.SIGINT, signal.SIGRTMIN, 0]


@pytest.mark.parametrize("command, status", [(["sh", "-c", "exit 7"], 7), (["no such program"], 127), ([], 2)])
def test_run_returns_the_status(command, status, jobs):
    assert jobs.cli("run", "--", *command, shim=False, check=False).returncode == status

"""The site's log, and `fsshim summary`."""

import errno
import json
import os
import stat

import pytest

from support.waiting import eventually

RENAME = "import os, sys; os.chdir(sys.argv[1]); open('a', 'w').close(); os.rename('a', 'b')\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "site log").mkdir()
    (tmp_path / "site log").chmod(0o1733)
    return tmp_path / "site log"


def records(folder):
    return [json.loads(line) for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()]


def rows(jobs, folder):
    found = json.loads(jobs.cli("summary", folder, "--json").stdout)["rows"]
    return {(row["mount"], row["library"]): (row["cured"], row["failed"], row["unpublished"]) for row in found}


def test_a_cure_is_recorded_once_in_a_private_file(folder, mount, jobs):
    m = mount("azureml")
    env = {"FSSHIM_LOG_DIR": folder, "SLURM_JOB_ID": 42, "FSSHIM_LOG": "quiet"}
    jobs.run(RENAME + "os.rename('b', 'c')", m.path, env=env)
    jobs.run(RENAME, jobs.cwd, env=env)
    [file], [record] = folder.iterdir(), records(folder)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    wanted = {"host": os.uname().nodename, "job": "42", "mount": str(m.path), "library": "python", "outcome": "cured"}
    assert wanted.items() <= record.items() and record["fallback"] == "rename" and record["user"] and record["time"]


def test_the_summary_counts_jobs_for_each_mount_and_library(folder, mount, jobs):
    azure, hdfs = mount("azureml"), mount("hdfs")
    env = {"FSSHIM_LOG_DIR": folder}
    hdf5 = "import h5py, sys\nwith h5py.File(sys.argv[1] + '/a.h5', 'w') as file: file['x'] = [1]"
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {RENAME!r}, sys.argv[1]])\n"
    caught = "try: sys.exit(3)\nexcept SystemExit: pass"
    for code in RENAME + caught, child * 2, RENAME + "1 / 0", RENAME + "sys.exit(3)", child + "exit('no')":
        jobs.run(code, azure.path, env=env, check=False)
    jobs.cli("run", "--", "python", "-c", RENAME + "os.abort()", azure.path, env=env, shim=False, check=False)
    jobs.run(hdf5, hdfs.path, env=env)
    assert rows(jobs, folder) == {
        (str(azure.path), "python"): (2, 4, 0),
        (str(hdfs.path), "h5py"): (1, 0, 0),
        (str(azure.path), "native code"): (0, 1, 0),  # the crash
    }
    table = jobs.cli("summary", env=env).stdout.splitlines()
    assert table[0].startswith("MOUNT") and table[2].split()[:6] == [str(azure.path), "python", "2", "0", "4", "0"]


def test_work_is_unpublished_until_it_is_drained(folder, mount, jobs):
    m, env = mount("hdfs"), {"FSSHIM_LOG_DIR": folder, "SLURM_JOB_ID": 7}
    code = """
        import sys
        with open(sys.argv[1], "w+b") as file:
            file.write(b"ab"), file.flush(), file.seek(0), file.write(b"c"), file.truncate(2)
            print("ready"), input()
    """
    job = jobs.start(code, m.path / "out", env=env)
    job.expect("ready")
    with m.fail(errno.ENOSPC, kinds="write", repeat=True):
        job.send()
        job.finish(check=False)
        jobs.kill_everything(job)
        assert jobs.cli("drain", env=env, check=False).returncode == 1
    assert rows(jobs, folder) == {(str(m.path), "python"): (0, 1, 1)}
    jobs.cli("drain", env=env)
    assert rows(jobs, folder) == {(str(m.path), "python"): (0, 1, 0)} and (m.backing / "out").read_bytes() == b"cb"


@pytest.mark.parametrize("trouble", ["missing", "full", "stalled", "behind a link", "none"])
def test_a_troubled_folder_costs_a_job_nothing(trouble, mount, jobs):
    m, logs = mount("azureml"), mount("healthy")
    (jobs.cwd / "link").symlink_to(logs.path)
    folder = {"missing": jobs.cwd / "missing", "behind a link": jobs.cwd / "link"}.get(trouble, logs.path)
    fault = logs.fail(errno.ENOSPC, repeat=True) if trouble == "full" else logs.pause()
    code = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n" + RENAME + "sys.exit(5)"
    done = jobs.run(code, m.path, env={"FSSHIM_LOG_DIR": folder, "FSSHIM_LOG": "quiet"}, check=False)
    assert (done.returncode, done.stderr, os.listdir(m.backing)) == (5, "", ["b"])
    if trouble not in ("missing", "full"):
        fault.wait()
        fault.resume()
        eventually(lambda: [record["outcome"] for record in records(logs.backing)] == ["cured", "failed"])


def test_no_password_is_recorded_and_a_name_stays_text(folder, jobs):
    code = """
        from fsshim.base import report
        report.fallback('/mnt/"a\\\\n\\\\udcff', "flock locks", "cannot reach redis://:hunter2@host:1/0?password=hunter2")
    """.replace("\\\\", "\\")
    jobs.run(code, env={"FSSHIM_LOG_DIR": folder, "FSSHIM_LOCKS": "redis://:hunter2@127.0.0.1:1/0"})
    [record] = records(folder)
    assert "hunter2" not in str(record) and record["path"] == '/mnt/"a\n\udcff'


def test_the_summary_survives_whatever_is_in_the_folder(folder, jobs):
    def line(job, **fields):
        record = {"version": 1, "user": "u", "job": str(job), "mount": "/m", "library": "h5py", "outcome": "cured"}
        return json.dumps({**record, **fields}).encode() + b"\n"

    spoiled = [b"\xff\xfe\n", b"[]\n", b"[" * 60_000 + b"\n", line(1, mount=[1]), b"x" * 200_000 + b"\n", line(1)[:30]]
    (folder / "node").mkdir()
    (folder / "node" / "a.jsonl").write_bytes(b"".join(line(n // 2) for n in range(100_000)))
    (folder / "b.jsonl").write_bytes(b"".join(spoiled) + line("after") + line(1, mount="/\x1b[2J\ud800"))
    os.mkfifo(folder / "pipe.jsonl")
    (folder / "zero.jsonl").symlink_to("/dev/zero")
    assert rows(jobs, folder)["/m", "h5py"] == (50_001, 0, 0)
    table = jobs.cli("summary", folder).stdout
    assert "\x1b" not in table and "records: 100002, spoiled lines: " in table


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to own files as two users")
def test_nobody_can_speak_for_another_users_job(folder, jobs):
    record = {"user": "a", "job": "1", "mount": "/m", "library": "h5py"}
    (folder / "own.jsonl").write_text(json.dumps({**record, "outcome": "cured"}))
    (folder / "forged.jsonl").write_text(json.dumps({**record, "mount": None, "outcome": "failed"}))
    os.chown(folder / "forged.jsonl", 12345, 12345)
    assert rows(jobs, folder) == {("/m", "h5py"): (1, 0, 0)}


@pytest.mark.parametrize("words", [["summary"], ["summary", "nowhere"], ["drain", "nowhere"], ["pending", "--all"]])
def test_a_wrong_argument_gives_status_2(words, jobs):
    done = jobs.cli(*words, check=False)
    assert done.returncode == 2 and "Traceback" not in done.stderr and done.stderr.splitlines()[-1].startswith("fsshim")

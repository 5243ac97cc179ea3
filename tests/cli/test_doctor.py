"""`fsshim doctor`, and the progress of a long publish."""

import errno
import json
import time

import pytest


def test_a_healthy_machine_gets_one_screen_and_status_0(jobs):
    (jobs.cwd / "hub").mkdir()
    done = jobs.cli("doctor", shim=False, env={"HF_HOME": jobs.cwd / "hub"})
    assert len(done.stdout.splitlines()) <= 24
    assert all(text in done.stdout for text in ("is off", "h5py", "hub", "GiB free", "should work"))


def test_a_deficient_mount_needs_fsshim_on(mount, jobs):
    m = mount("rclone")
    off = jobs.cli("doctor", m.path / "output", shim=False, check=False)
    assert off.returncode == 1 and "FSSHIM=1" in off.stdout
    on = jobs.cli("doctor", m.path / "output").stdout
    expected = ["on, through FSSHIM", "random writes", "HDF5", "local copy", "native code", "--vfs-cache-mode writes"]
    assert all(text in on for text in expected) and len(on.splitlines()) <= 30


@pytest.mark.parametrize(
    "profile, env, problem",
    [
        ("s3-nodelete", {}, "delete"),
        ("azureml", {"FSSHIM_DISABLE": "os"}, "FSSHIM_DISABLE"),
        ("hdfs", {"FSSHIM_DISABLE": "h5py"}, "h5py patch"),
        ("healthy", {"FSSHIM_LOCKS": "redis://:hunter2@127.0.0.1:1/0"}, "127.0.0.1:1"),
    ],
)
def test_what_fsshim_cannot_cover_fails_the_prologue(profile, env, problem, mount, jobs):
    done = jobs.cli("doctor", mount(profile).path, "--json", env=env, check=False)
    found = json.loads(done.stdout)
    assert done.returncode == 1 and not found["ok"] and problem in " ".join(found["problems"])
    assert "hunter2" not in done.stdout + done.stderr


def test_a_full_mount_fails_the_prologue(mount, jobs):
    m = mount("hdfs")
    m.fail(errno.ENOSPC, kinds="write", repeat=True)
    done = jobs.cli("doctor", m.path, check=False)
    assert done.returncode == 1 and "No space left" in done.stdout


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_long_publish_shows_progress(on_terminal, mount, jobs):
    m = mount("hdfs")
    code = """
        import os, pty, sys
        if sys.argv[2] == "True":
            screen, terminal = pty.openpty()
            os.dup2(terminal, 2)
        with open(sys.argv[1], "a+b") as file:
            file.truncate(20 << 20)
        if sys.argv[2] == "True":
            print(os.read(screen, 65536).decode())
    """
    pause = m.pause(2, kinds="write", path="*.part")
    job = jobs.start(code, m.path / "file", on_terminal)
    pause.wait()
    time.sleep(2.1)
    pause.resume()
    done = job.finish()
    assert "100%|" in done.stdout if on_terminal else done.stderr.count("of 20 MiB") == 1


def test_the_verdict_follows_from_the_mount_and_not_from_what_is_installed(mount, jobs):
    m = mount("azureml")
    done = jobs.cli("doctor", m.path)
    assert "should work" not in done.stdout and "`FSSHIM_LINKS=copy fsshim run --native -- COMMAND`" in done.stdout
    assert jobs.cli("doctor", m.path, "--strict", check=False).returncode == 1
    doctor = ["fsshim", "doctor", m.path, "--strict"]
    assert "should work" in jobs.cli("run", "--native", "--", *doctor, env={"FSSHIM_LINKS": "copy"}).stdout


@pytest.mark.parametrize("profile, can_execute", [("s3", False), ("no-metadata", False), ("healthy", True)])
def test_scripts_and_watchers_are_reported(profile, can_execute, mount, jobs):
    m = mount(profile)
    found = json.loads(jobs.cli("doctor", m.path, ".", "--json", check=False).stdout)
    answers = [(each["can_execute"], each["watchers_hear_other_hosts"]) for each in found["mounts"]]
    assert answers == [(can_execute, False), (True, None)] and list(m.backing.iterdir()) == []
    assert ("status 126" in str(found["warnings"])) != can_execute


@pytest.mark.parametrize("variable, reason", [("SLURM_TMPDIR", "in SLURM_TMPDIR"), ("TMPDIR", "this job's own")])
def test_scratch_that_goes_with_the_job_is_reported(variable, reason, jobs, tmp_path):
    (tmp_path / "job.98765").mkdir()
    env = {"FSSHIM_SCRATCH": None, variable: tmp_path / "job.98765", "SLURM_JOB_ID": 98765, "COLUMNS": 200}
    assert any(
        "will not outlive" in line and reason in line for line in jobs.cli("doctor", ".", env=env).stdout.split("\n")
    )


def test_settings_that_do_nothing_are_reported(jobs):
    done = jobs.cli("doctor", ".", env={"FSSHIM_MOUNTS": jobs.cwd, "FSSHIM_LOG_DIR": jobs.cwd / "missing"})
    assert "only local disks" in done.stdout and "nothing is logged" in done.stdout

"""The supervisor is killed at every step of its work on the mount. No file is damaged, and recovery finishes."""

import itertools
import os
import signal
import subprocess
from pathlib import Path

import pytest

from support import supervised
from support.trees import contents
from support.waiting import eventually

OLD, NEW = b"o" * 3000, b"N" * 3000
# What the client does -> what that leaves in the file
ACTIONS = {
    "{client} update file": NEW,
    "{client} replace file 3000": NEW,
    "echo row >> file": OLD + b"row\n",
}


@pytest.mark.parametrize("action", ACTIONS)
def test_killing_the_supervisor_at_every_step(action, mount, jobs, tmp_path):
    m, client = mount("s3"), supervised.static_client(tmp_path)
    supervised.shell(jobs, f"{client} replace file 1000; echo >> file; rm file", cwd=m.path)  # the probe
    for step in itertools.count(1):
        folder = m.backing / str(step)
        folder.mkdir()
        (folder / "file").write_bytes(OLD)
        script = f"echo ready; read _; cd {step}; {action.format(client=client)}"
        job = supervised.start(jobs, "sh", "-c", script, cwd=m.path)
        job.expect("ready")
        with m.kill(supervised.supervisor_of(job), at=step, after=True) as kill:
            job.send()
            done = job.finish(check=False)
            was_killed = kill.fired
        if not was_killed:
            break
        assert done.returncode == 74 and "the supervisor has died" in done.stderr
        jobs.cli("recover", m.path / str(step), check=False)  # `fsshim run` has seen to scratch
        left = contents(folder)
        left.pop("file.tmp", None)  # a disk would have it too
        assert left in ({"file": OLD}, {"file": ACTIONS[action]}), (was_killed, done.stderr)
    assert step > 5 and done.returncode == 0
    assert contents(folder) == {"file": ACTIONS[action]}


def test_the_supervisor_is_killed_while_files_are_open(mount, jobs):
    """As when memory runs out. An upload ends with what was written, and `fsshim run` publishes a log's copy."""
    m = mount("s3")
    (m.backing / "old").write_bytes(OLD)
    job = supervised.start(jobs, "sh", "-c", "exec 3> new 4>> old; echo a >&3; echo b >&4; echo; read _", cwd=m.path)
    job.expect()
    os.kill(supervised.supervisor_of(job), signal.SIGKILL)
    assert job.wait() == 74
    assert eventually(lambda: contents(m.backing) == {"new": b"a\n", "old": OLD + b"b\n"}), contents(m.backing)


def test_the_supervisor_is_the_last_choice_when_memory_runs_out(jobs):
    lowering = subprocess.run(["sh", "-c", "echo -999 > /proc/self/oom_score_adj"], capture_output=True)
    own = Path("/proc/self/oom_score_adj").read_text()
    done = supervised.shell(jobs, "cat /proc/self/oom_score_adj /proc/$PPID/oom_score_adj", on_disks=True)
    assert done.stdout == own + (own if lowering.returncode else "-999\n")

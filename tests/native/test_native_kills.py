"""The supervisor is killed at every step of its work on the mount. No file is damaged, and recovery finishes."""

import itertools

import pytest

from support import supervised
from support.trees import contents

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

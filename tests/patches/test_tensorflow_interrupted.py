"""A save is killed, or its mount fails, at every step. The latest checkpoint still restores."""

import errno
import functools
import itertools
import shutil
from pathlib import Path

import pytest

from support.jobs import Jobs
from support.trees import contents

SERVER = Path(__file__).parents[1] / "programs" / "tensorflow_server.py"
OLD, NEW, OP_ERROR = 11, 22, 99
SAVES = {"next": f"save({NEW})", "over-the-last": f"save({NEW}, over_the_last=True)"}

# A save under a new name takes the same steps on both mounts that have no rename.
CASES = [case for case in itertools.product(["s3", "hdfs", "azureml"], SAVES) if case != ("azureml", "next")]

pytestmark = pytest.mark.parametrize("profile, save", CASES)


class Server:
    def __init__(self, jobs, *arguments):
        self.scratch = jobs.scratch
        self._job = jobs.start_python(SERVER, *arguments, python="old", env={"FSSHIM_LOG": "quiet"})

    def run(self, folder, statement, arm=lambda pid: None):
        """Return the exit status, and what the fault struck."""
        self._job.send(f"os.chdir({str(folder)!r}); {statement}")
        fault = arm(int(self._job.expect("pid ").split()[1]))
        self._job.send()
        status = int(self._job.expect("status ").split()[1])
        if fault:
            fault.disarm()
        return status, fault and fault.fired


@pytest.fixture(scope="module")
def servers():
    with Jobs() as jobs:
        yield Server(jobs, "fork"), Server(jobs)


def check_each_step(m, writer, reader, statement, arm, statuses):
    first = m.backing / "first"
    first.mkdir()
    assert reader.run(m.path / "first", f"save({OLD})")[0] == 0
    restored = {}
    for step in itertools.count(1):
        folder = shutil.copytree(first, m.backing / str(step))
        status, struck = writer.run(m.path / folder.name, statement, functools.partial(arm, step))
        assert status in (statuses if struck else [0]), struck
        for copies in writer.scratch.glob("*/copies"):
            shutil.rmtree(copies)

        state = outline(folder)
        if state not in restored:
            again = shutil.copytree(folder, m.backing / f"{step}-again")
            # From the backing folder, where fsshim has no part in the restore.
            recovered, _ = reader.run(m.path / folder.name, f"recover(['recover', '.']); restore({str(folder)!r})")
            assert not [name for name in contents(folder) if ".fsshim" in name], struck
            restarted, _ = reader.run(m.path / again.name, "restore()")
            restored[state] = {recovered, restarted}
        assert restored[state] <= ({NEW} if status == 0 else {OLD, NEW}), struck
        if not struck:
            assert {OLD} in restored.values()
            return


def outline(folder):
    """Tells the outcomes of two steps apart, except by the random names of work files."""
    files = [(name, data) for name, data in contents(folder).items() if data is not None]
    return tuple(
        sorted(("", len(data), b"") if ".fsshim" in name else (name, len(data), data[:8]) for name, data in files)
    )


def test_a_kill_at_any_step(servers, mount, profile, save):
    m = mount(profile)

    def arm(step, pid):
        return m.kill(pid, step, after=True, kinds=["create", "open", "write", "flush", "unlink", "rename"])

    check_each_step(m, *servers, SAVES[save], arm, [-9])


@pytest.mark.parametrize("number, lasting", [(errno.ENOSPC, True), (errno.EIO, False)], ids=["full", "glitch"])
def test_a_failure_at_any_write_close_or_unlink(servers, mount, profile, save, number, lasting):
    m = mount(profile)

    def arm(step, pid):
        return m.fail(number, step, repeat=lasting, kinds=["write", "flush", "unlink"], job=pid)

    check_each_step(m, servers[1], servers[1], SAVES[save], arm, [0, OP_ERROR])

"""A writer is killed, or its mount fails, at every step. A whole version is always there, and can be had back."""

import errno
import functools
import itertools
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from support.trees import contents, copies_in

SERVER = Path(__file__).parents[1] / "programs" / "forking_server.py"
# More than one write each, so that a copy can stop half way.
OLD, NEW, ROW = b"old." * 300_000, b"new!" * 400_000, b"one more row\n"
MAKE_NEW = "b'new!' * 400_000"


class Work(NamedTuple):
    statement: str
    before: dict
    after: dict


TREE = {"": None, "/a": NEW, "/sub": None, "/sub/b": b"small"}
WORK = {
    "publish": Work(
        f"with fsshim.stage('file') as local: open(local, 'wb').write({MAKE_NEW})",
        {},
        {"file": NEW},
    ),
    "update": Work(f"with open('file', 'r+b') as file: file.write({MAKE_NEW})", {"file": OLD}, {"file": NEW}),
    "stage": Work(
        f"with fsshim.stage('file') as local: open(local, 'r+b').write({MAKE_NEW})",
        {"file": OLD},
        {"file": NEW},
    ),
    "replace": Work("os.replace('temporary', 'file')", {"file": OLD, "temporary": NEW}, {"file": NEW}),
    "move-tree": Work(
        "os.rename('from', 'to')",
        {f"from{name}": data for name, data in TREE.items()},
        {f"to{name}": data for name, data in TREE.items()},
    ),
    "append": Work(f"with open('file', 'ab') as log: log.write({ROW!r})", {"file": OLD}, {"file": OLD + ROW}),
}


class Bench:
    """One mount, and processes that each start on a fresh folder in it."""

    def __init__(self, m, jobs, work):
        self.mount, self.jobs, self.work = m, jobs, work
        self._server = jobs.start_python(SERVER, env={"FSSHIM_LOG": "quiet"})
        self._numbers = itertools.count()
        self.start_afresh()
        assert self.run(work.statement) == 0  # so that the probe is not among the steps
        assert contents(self.folder) == work.after

    def each_step(self, arm):
        """Do the work afresh with a fault at its first step, its second and so on. Yield each exit status."""
        for step in itertools.count(1):
            self.start_afresh()
            status = self.run(self.work.statement, functools.partial(arm, step))
            if not self.struck:
                assert step > 1 and status == 0
                return
            self.assert_whole_version_on_mount()
            yield status

    def start_afresh(self):
        self.folder = self.mount.backing / str(next(self._numbers))
        self.folder.mkdir()
        for name, data in self.work.before.items():
            (self.folder / name).mkdir() if data is None else (self.folder / name).write_bytes(data)

    def run(self, statement, arm=lambda pid: None):
        self._server.send(f"os.chdir({str(self.mount.path / self.folder.name)!r}); exec({statement!r})")
        fault = arm(int(self._server.expect("pid").split()[1]))
        self._server.send()
        status = int(self._server.expect("status").split()[1])
        if fault:
            self.struck = fault.fired
            fault.disarm()
        return status

    def recover(self, *arguments):
        return self.run(f"sys.exit(fsshim.cli.main(['recover', *{arguments!r}]))")

    def lose_scratch(self):
        for folder in self.jobs.scratch.glob("*/copies"):
            shutil.rmtree(folder)

    def assert_whole_version_on_mount(self):
        found = list(contents(self.folder).values())
        has = [all(data in found for data in state.values()) for state in (self.work.before, self.work.after)]
        assert any(has), f"nothing whole after {self.struck}"

    def assert_before_or_after(self, folder, allowed=None):
        state = {name: data for name, data in contents(folder).items() if ".partial-" not in name}
        sizes = {name: data and len(data) for name, data in state.items()}
        is_allowed = state in (allowed or [self.work.before, self.work.after])
        assert is_allowed, f"{sizes} after {self.struck}"


# Where the mount can update or append by itself, fsshim has no part in it.
CASES = [
    *(("s3", work) for work in WORK if work != "stage"),
    *(("hdfs", work) for work in ("publish", "update", "replace")),
    *(("azureml", work) for work in ("publish", "stage", "replace", "move-tree")),
    ("gcsfuse", "move-tree"),
]


@pytest.fixture(params=CASES, ids="-".join)
def bench(request, mount, jobs):
    profile, work = request.param
    return Bench(mount(profile), jobs, WORK[work])


def test_a_kill_at_any_step_is_recovered_from_the_mount_alone(bench):
    for status in bench.each_step(lambda step, pid: bench.mount.kill(pid, step, after=True)):
        assert status == -9
        bench.lose_scratch()
        assert bench.recover(".") == 0
        bench.assert_before_or_after(bench.folder)


def test_a_restarted_job_gets_a_whole_version_with_no_command(bench):
    # A kill among the lock's own files leaves the job's files as the step before did.
    kinds = ["open", "write", "unlink", "rename"]
    for status in bench.each_step(lambda step, pid: bench.mount.kill(pid, step, after=True, kinds=kinds)):
        assert status == -9
        bench.lose_scratch()
        seen = bench.jobs.cwd / bench.folder.name
        assert bench.run(f"import shutil; shutil.copytree('.', {str(seen)!r})") == 0
        bench.assert_before_or_after(seen)


@pytest.mark.parametrize("number, lasting", [(errno.ENOSPC, True), (errno.EIO, False)], ids=["full", "glitch"])
def test_a_failure_at_any_step_is_reported_and_loses_nothing(bench, number, lasting):
    kinds = ["write", "flush", "unlink", "rename"]
    for status in bench.each_step(lambda at, pid: bench.mount.fail(number, at, repeat=lasting, kinds=kinds, job=pid)):
        assert status in (0, number), bench.struck
        if status == 0:
            assert bench.work.after.items() <= contents(bench.folder).items(), f"a silent miss after {bench.struck}"
        assert bench.recover(".") == 0
        bench.assert_before_or_after(bench.folder)
        if any(copies_in(bench.jobs.scratch)):
            assert bench.recover() == 0
            bench.assert_before_or_after(bench.folder, [bench.work.after])
        assert copies_in(bench.jobs.scratch) == []

"""The administrators' page from top to bottom, on a one-node Slurm whose jobs append to logs on the S3 model."""

import contextlib
import json
import os

import pytest

from deployments.machine import numbered, recipes, require
from support import Unavailable
from support.waiting import eventually

MODULE_FILE = "/etc/environment-modules/modules/fsshim"
ROWS = 185
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY")
SLURM_CONF = """
ClusterName=trial
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=300
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
Epilog=/etc/slurm/epilog
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SlurmctldLogFile=/run/slurmctld.log
SlurmdLogFile=/run/slurmd.log
NodeName=localhost CPUs=1 RealMemory=1000
PartitionName=all Nodes=localhost Default=YES State=UP
"""
CGROUP_CONF = "CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n"
# Mounted afresh in the machine's namespace, so that Slurm's groups are below the ones that this test runs in.
CONTROL_GROUPS = """
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for name in freezer memory; do
        mkdir /sys/fs/cgroup/$name
        mount -t cgroup -o $name cgroup /sys/fs/cgroup/$name
    done
"""
# No upload can hold an update in place, so the last one is only in scratch when Slurm kills the keeper.
UPDATE = """
import os

with open("/mnt/out/" + os.environ["RUN"], "r+b") as file:
    for number in range(1000):
        file.seek(0)
        file.write(b"%d" % number)
        file.flush()
    os.kill(os.getpid(), 9)
"""


def page(heading):
    return recipes("administration.md", heading)


class Slurm:
    def __init__(self, machine):
        self.machine = machine
        self._names = {}

    def add_to_module(self, lines):
        self.machine.write(MODULE_FILE, self.machine.file(MODULE_FILE).read_text() + lines)

    def submit(self, name, then, script=None):
        """Return the job's id. Its log has one row already."""
        self.machine.new_log(name)
        self.machine.write(f"/mnt/home/{name}.sh", script or recipes("cluster.md", "Slurm with environment modules")[0])
        options = ["--parsable", "--requeue", "--open-mode=append", f"--output={name}.out"]
        variables = {"RUN": name, "ROWS": str(ROWS), "THEN": then}
        job = self.machine.run("sbatch", *options, f"{name}.sh", user=True, env=variables)
        self._names[job] = name
        return job

    def await_rows(self, name, rows):
        assert eventually(lambda: self.machine.rows_flushed(name) >= rows, 120), self.output(name)

    def await_state(self, job, *states):
        """A job is COMPLETING until its epilog has ended."""
        eventually(lambda: self.state(job) in (*states, *ENDED), 180)
        assert self.state(job) in states, self.output(self._names[job])

    def state(self, job):
        return self.machine.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    def output(self, name):
        return self.machine.file(f"/mnt/home/{name}.out").read_text()

    def log(self, name):
        return self.machine.stored(name)

    @contextlib.contextmanager
    def without_epilog(self):
        self.machine.write("/etc/slurm/epilog", "#!/bin/sh\n", 0o755)
        try:
            yield
        finally:
            self.machine.write("/etc/slurm/epilog", page("Switch on")[0], 0o755)

    def fsshim(self, *arguments):
        return self.machine.run("/opt/fsshim/bin/fsshim", *arguments)


@pytest.fixture(scope="module")
def slurm(machine):
    require("slurmctld", "slurmd", "sbatch", "modulecmd")
    if not os.path.isdir("/sys/fs/cgroup/freezer"):
        raise Unavailable("without systemd, Slurm needs version 1 of control groups")
    slurm = Slurm(machine)
    install, folders, variables = page("Install")
    machine.install(install + folders)
    slurm.add_to_module(variables + page("Limit")[0])
    machine.write("/etc/slurm/epilog", page("Switch on")[0], 0o755)
    machine.write("/etc/slurm/slurm.conf", SLURM_CONF)
    machine.write("/etc/slurm/cgroup.conf", CGROUP_CONF)
    machine.run("sh", "-ec", CONTROL_GROUPS)
    daemons = [machine.start(name, "-D") for name in ("slurmctld", "slurmd")]
    try:
        assert eventually(lambda: machine.run("sinfo", "--noheader", "--format=%T", check=False) == "idle", 60)
        yield slurm
    finally:
        machine.run("scancel", "--partition=all", check=False)
        eventually(lambda: not machine.run("squeue", "--noheader", check=False))
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
        machine.run("sh", "-c", "find /sys/fs/cgroup/*/slurm* -depth -type d -delete", check=False)


def test_report_mode_changes_nothing_and_logs_the_failure(slurm):
    before = slurm.machine.file(MODULE_FILE).read_text()
    slurm.add_to_module(page("Report")[0])
    job = slurm.submit("report", "end")
    slurm.await_state(job, "FAILED")
    slurm.machine.write(MODULE_FILE, before)
    assert "PermissionError" in slurm.output("report") and slurm.log("report") == numbered(1)
    assert "/mnt/out" in slurm.fsshim("summary", "/var/log/fsshim")


@pytest.mark.parametrize("start", ["python3", "env PYTHONPATH=. python3", "fsshim run --native -- python3"])
def test_a_job_that_ends_by_itself(start, slurm):
    name, script = f"ends-{start.split()[0]}", recipes("cluster.md", "Slurm with environment modules")[0]
    slurm.await_state(slurm.submit(name, "end", script.replace("python3", start)), "COMPLETED")
    assert slurm.log(name) == numbered(1 + ROWS)


@pytest.mark.parametrize("epilog", [True, False], ids=["epilog", "no-epilog"])
@pytest.mark.parametrize("ending", ["scancel", "memory"])
def test_a_killed_job_loses_no_flushed_row(ending, epilog, slurm):
    name = f"{ending}-{epilog}"
    with contextlib.nullcontext() if epilog else slurm.without_epilog():
        job = slurm.submit(name, "wait" if ending == "scancel" else "eat")
        slurm.await_rows(name, 1 + ROWS // 2)
        if ending == "scancel":
            slurm.machine.run("scancel", job, user=True)
        slurm.await_state(job, *(["CANCELLED"] if ending == "scancel" else ["OUT_OF_MEMORY", "FAILED"]))
    rows, flushed = len(slurm.log(name).splitlines()), slurm.machine.rows_flushed(name)
    assert rows >= flushed and slurm.log(name) == numbered(rows), slurm.output(name)


def test_the_epilog_publishes_what_only_scratch_holds(slurm):
    slurm.machine.write("/mnt/home/update.py", UPDATE)
    script = recipes("cluster.md", "Slurm with environment modules")[0].replace("train.py", "update.py")
    with slurm.without_epilog():
        slurm.await_state(slurm.submit("stranded", "end", script), "FAILED")
    assert slurm.log("stranded") != "999" and "/mnt/out/stranded" in slurm.fsshim("pending", "/var/spool/fsshim")

    slurm.await_state(slurm.submit("drained", "end", script), "FAILED")
    assert slurm.log("stranded") == slurm.log("drained") == "999"


@pytest.mark.parametrize("node", ["same", "other"])
def test_a_requeued_job_carries_on_from_its_last_flushed_row(node, slurm):
    name = f"requeue-{node}"
    job = slurm.submit(name, "wait")
    slurm.await_rows(name, 1 + ROWS // 2)
    slurm.machine.run("scontrol", "requeuehold", job)
    slurm.await_state(job, "PENDING")
    flushed = slurm.machine.rows_flushed(name)
    if node == "other":  # to the job, that is a node with nothing in scratch
        slurm.machine.run("find", "/var/spool/fsshim", "-mindepth", "1", "-delete")
    slurm.machine.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    slurm.machine.run("scontrol", "release", job)
    slurm.await_state(job, "COMPLETED")
    # The kill may have come between a flush and the note of it.
    assert slurm.log(name) in (numbered(flushed + ROWS), numbered(flushed + ROWS + 1)), slurm.output(name)


def test_watching(slurm):
    assert "/mnt/out" in slurm.machine.run("bash", "-lec", "module load fsshim\n" + page("Watch")[0])
    records = [json.loads(line) for file in slurm.machine.file("/var/log/fsshim").iterdir() for line in file.open()]
    assert any(record["job"] and record["outcome"] == "cured" for record in records)


def test_a_job_outlives_an_upgrade_and_a_removal(slurm):
    script = recipes("cluster.md", "Slurm with environment modules")[0]
    script += "until [ -e removed ]; do sleep 0.1; done\nsrun env PYTHONPATH=. python3 train.py\n"
    job = slurm.submit("outlives", "end", script)
    slurm.await_rows("outlives", 2)
    remove, purge = page("Remove")
    slurm.machine.install(page("Upgrade")[0] + remove)
    slurm.machine.write("/mnt/home/removed", "")
    slurm.await_state(job, "COMPLETED")
    assert slurm.log("outlives") == numbered(1 + 2 * ROWS)

    slurm.await_state(slurm.submit("removed-log", "end"), "FAILED")
    assert "PermissionError" in slurm.output("removed-log")
    slurm.machine.install(purge)
    assert not slurm.machine.file("/opt/fsshim").exists()
    assert not list(slurm.machine.file("/usr/lib").glob("python3*/sitecustomize"))

"""The jobs that run on every real client."""

from pathlib import Path

from support.guest import PATIENCE

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
HELD = "no overlap in 10 rounds"


def litter(folder):
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*") if ".fsshim" in str(path.relative_to(folder))
    )


def run_cases(jobs, program, clients, **options):
    """Run a program of tests/programs with fsshim. Then check, without it, what fresh mounts show."""
    __tracebackhide__ = True
    options["timeout"] = PATIENCE
    clients[0].jobs.python(PROGRAMS / program, "run", *[client.path for client in clients], **options)
    copies = [client.stored() for client in clients]
    assert [litter(copy) for copy in copies] == [[] for _ in copies]
    jobs.python(PROGRAMS / program, "check", *copies, shim=False, **options)


def lock_trial(client, **env):
    """`fsshim verify-locks` on two hosts. Gives the status, and {lock: verdict}, on which both must agree."""
    options = {"env": {"WORLD_SIZE": 2, **env}}
    started = [
        client.jobs.start_python("-m", "fsshim", "verify-locks", path, host=host, **options)
        for path, host in ((client.path, "a"), (client.other, "b"))
    ]
    reports = []
    for done in [job.finish(PATIENCE, check=False) for job in started]:
        assert "2 processes on 2 hosts" in done.stdout, done.stderr
        reports.append((done.returncode, {line[:18].strip(): line[18:] for line in done.stdout.splitlines()[1:5]}))
    assert reports[0] == reports[1]
    return reports[0]

"""`fsshim verify-locks` on simulated hosts."""

from support.lockers import names_in, two_hosts
from support.redis_server import redis_server

HELD, OVERLAPPED = "no overlap in 10 rounds", "OVERLAPPED in 10 of 10 rounds"


def verify(jobs, places, **env):
    """Return the status and the verdicts, on which every process must agree."""
    started = [
        jobs.start_python("-m", "fsshim", "verify-locks", each.path, host=host, env=env) for each, host in places
    ]
    reports = set()
    for job in started:
        done = job.finish(check=False)
        assert f"{len(places)} processes" in done.stdout, done.stderr
        reports.add((done.returncode, *(line[18:] for line in done.stdout.splitlines()[1:5])))
    (report,) = reports
    return report


def test_lock_files_hold_where_the_kernels_overlap(mount, jobs):
    here, there = two_hosts(mount, "gcsfuse", subtype="gcsfuse")
    (here.backing / ".fsshim-verify").mkdir()
    (here.backing / ".fsshim-verify" / "hello.0007.killed-earlier.0").touch()
    assert verify(jobs, [(here, "a"), (there, "b")]) == (0, OVERLAPPED, OVERLAPPED, HELD, HELD)
    assert names_in(here.backing) == []


def test_an_overlap_of_fsshims_own_is_a_failure(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    report = verify(jobs, [(here, "a"), (here, "a"), (there, "b")], FSSHIM_LOCKS="local", OMPI_COMM_WORLD_SIZE=3)
    assert report == (1, "fails", "fails", OVERLAPPED, OVERLAPPED)


def test_one_host_proves_nothing(mount, jobs):
    assert verify(jobs, [(mount("healthy"), "a")] * 2, SLURM_STEP_NUM_TASKS=2) == (2, HELD, HELD, HELD, HELD)


def test_redis_holds_on_rclone(mount, jobs):
    with redis_server() as server:
        report = verify(jobs, list(zip(two_hosts(mount, "rclone"), "ab")), FSSHIM_LOCKS=server.url, PMI_SIZE=2)
    assert report == (0, OVERLAPPED, OVERLAPPED, HELD, HELD)


def test_a_wrong_path_is_reported_at_once(jobs):
    done = jobs.cli("verify-locks", "missing", check=False)
    assert (done.returncode, done.stderr) == (2, "fsshim: [Errno 2] No such file or directory: 'missing'\n")

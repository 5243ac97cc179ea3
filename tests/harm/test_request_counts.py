"""Calls that need no fallback cost the requests that they cost without fsshim."""

import functools
import os
import time

import h5py
import pytest

FILES = 200
# Other hosts' interrupted work is looked for once a second, in three folders, so a slow run has more of these.
LOOKUPS_PER_SECOND = 6
MOUNTS = {
    "healthy": {},
    "s3": {},
    "gcsfuse": {"entry_timeout": 60, "attr_timeout": 60, "negative_timeout": 5},
}
# What is done to each path, and the most requests for each one that is made without fsshim.
WORK = {
    "read": ("with open(path, 'rb') as file: file.read()", 1.05),
    "stat": ("os.stat(path)", 1.05),
    "exists": ("assert not os.path.exists(path + '.missing')", 1.1),
    "listdir": ("os.listdir(folder)", 1.1),
    "h5py": ("import h5py; h5py.File(path, 'r').close()", 1.1),
    "write": ("with open(path + '.new', 'w') as file: file.write('small')", 1.2),
    "unlink": ("os.unlink(path)", 1.2),
}


def settled_counts(m):
    """The kernel sends a release after the close has returned."""
    counts = None
    while counts != (counts := m.counts):
        time.sleep(0.05)
    return {name: count for name, count in counts.items() if not name.startswith("bytes_")}


def requests_of(m, jobs, statement, sample, name, files, shim):
    """A folder for each run, so that none finds its names in the kernel's cache."""
    code = f"""
        import os, sys

        folder = sys.argv[1]
        for number in range(int(sys.argv[2])):
            path = f"{{folder}}/{{number}}"
            {statement}
    """
    (m.backing / name / "data").mkdir(parents=True)
    for number in range(files):
        (m.backing / name / "data" / str(number)).write_bytes(sample)
    m.reset()
    jobs.run(code, m.path / name / "data", files, shim=shim)
    return settled_counts(m)


@pytest.mark.parametrize("profile", MOUNTS)
@pytest.mark.parametrize("work", WORK)
def test_requests_stay_near_those_of_the_plain_job(mount, jobs, tmp_path, profile, work):
    m = mount(profile, **MOUNTS[profile])
    statement, limit = WORK[work]
    with h5py.File(tmp_path / "sample", "w") as file:
        file["x"] = 1
    sample = (tmp_path / "sample").read_bytes()
    requests = functools.partial(requests_of, m, jobs, statement, sample)
    requests("first", 2, shim=True)
    plain, started = requests("plain", FILES, shim=False), time.monotonic()
    shimmed = requests("second", FILES, shim=True)
    later_looks = LOOKUPS_PER_SECOND * int(time.monotonic() - started)
    assert sum(plain.values()) >= FILES
    assert sum(shimmed.values()) - later_looks <= limit * sum(plain.values()), f"{shimmed} against {plain}"


def test_open_logs_add_nothing_to_an_unrelated_unlink(mount, jobs):
    m = mount("s3")
    for name in ["few", "many", "warm", *range(300)]:
        (m.backing / str(name)).write_text("old\n")
    code = """
        import os, resource

        def reads():
            with open("/proc/thread-self/io") as counters:
                return int(dict(line.split(": ") for line in counters)["syscr"])

        def unlink(name):
            before = reads()
            os.unlink(name)
            print(reads() - before)

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        logs = [open("0", "a")]
        os.unlink("warm")
        unlink("few")
        logs += [open(str(number), "a") for number in range(1, 300)]
        unlink("many")
        input()
    """
    job = jobs.start(code, cwd=m.path)
    with_one, with_300 = int(job.expect()), int(job.expect())
    jobs.kill_everything(job)
    assert with_300 <= with_one + 5
    assert not os.path.exists(m.backing / "many")

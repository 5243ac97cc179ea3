"""An uncontended acquire and release through portalocker and fsshim, beside the file-based lock libraries."""

import functools

from benchmarks.harness import medians, show

CYCLES = 300
SETUPS = {
    "portalocker.Lock": "lock = portalocker.Lock(path); cycle = lambda: (lock.acquire(), lock.release())",
    "portalocker.lock": (
        "f = open(path, 'a'); cycle = lambda: (portalocker.lock(f, portalocker.LOCK_EX), portalocker.unlock(f))"
    ),
    "SoftFileLock": "lock = filelock.SoftFileLock(path); cycle = lambda: (lock.acquire(), lock.release())",
    "flufl.lock": "lock = flufl.lock.Lock(path); cycle = lambda: (lock.lock(), lock.unlock())",
}
JOB = """
import sys, time, filelock, flufl.lock, portalocker

path = sys.argv[1]
{setup}
cycle()
print("ready")
for line in sys.stdin:
    started = time.perf_counter()
    for _ in range({cycles}):
        cycle()
    print((time.perf_counter() - started) / {cycles} * 1000)
"""
MOUNTS = {"no caches": {}, "libfuse's default caches": {"entry_timeout": 1, "attr_timeout": 1}}


def milliseconds(job):
    job.send()
    return float(job.expect())


def requests(mount, job):
    mount.reset()
    milliseconds(job)
    return sum(count for name, count in mount.counts.items() if not name.startswith("bytes")) / CYCLES


def main(bench):
    for caches, overrides in MOUNTS.items():
        mount = bench.mount("nolocks-37", **overrides)
        jobs = {}
        for name, setup in SETUPS.items():
            code = JOB.format(setup=setup, cycles=CYCLES)
            jobs[name] = bench.jobs.start(code, mount.path / name, shim=name.startswith("portalocker"))
            jobs[name].expect("ready")
        times = medians({name: functools.partial(milliseconds, job) for name, job in jobs.items()}, rounds=12)
        counts = {name: requests(mount, job) for name, job in jobs.items()}
        for call, what in (("portalocker.lock", "on an open file"), ("portalocker.Lock", "which opens the file")):
            figures = {"fsshim": times[call], **{name: times[name] for name in ("SoftFileLock", "flufl.lock")}}
            show(f"{call}, {what}; a mount without locks, {caches}", figures, "SoftFileLock", "ms", target=1.3)
        show("Requests to the mount", counts, "SoftFileLock", "")
        for job in jobs.values():
            job.finish()

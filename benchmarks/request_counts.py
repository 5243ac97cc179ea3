"""Requests for work that needs no fallback, or is a process's first: at the FUSE daemon, and at real object stores."""

import sys
from pathlib import Path

import h5py

from support.clients import Clients

sys.path += [str(Path(__file__).parents[1] / "tests" / folder) for folder in ("harm", "real")]

import test_http_requests as http
import test_request_counts as fuse

FIRST_CALLS = {
    "first write of a small file": [http.WRITE],
    "first and later read of an .h5": [http.READ_HDF5, http.READ_HDF5],
    "first save of an .h5": [http.SAVE_HDF5],
    "first lock": [http.LOCK],
}


def main(bench):
    sample = bench.folder / "data.h5"
    with h5py.File(sample, "w") as file:
        file["x"] = [7]
    at_the_daemon(bench, sample.read_bytes())
    at_the_stores(sample.read_bytes())


def at_the_daemon(bench, sample):
    print(f"\nFUSE requests for {fuse.FILES} files, as a ratio to the plain job")
    mounts = {profile: bench.mount(profile, **options) for profile, options in fuse.MOUNTS.items()}
    for work, (statement, target) in fuse.WORK.items():
        ratios = []
        for profile, m in mounts.items():
            _, plain, shimmed = (
                sum(fuse.requests_of(m, bench.jobs, statement, sample, f"{work}-{run}", files, shim).values())
                for run, files, shim in (("first", 2, True), ("plain", fuse.FILES, False), ("second", fuse.FILES, True))
            )
            ratios.append(f"{profile} {shimmed / plain:.2f}")
        print(f"  {work:<10}{', '.join(ratios)}; target {target}", flush=True)


def at_the_stores(sample):
    print("\nHTTP requests, without fsshim and with it")
    with Clients() as clients:
        for kind in ("gcsfuse", "s3fs", "rclone"):
            with clients.open(kind) as bucket:
                (bucket.path / "data.h5").write_bytes(sample)
                for work, programs in FIRST_CALLS.items():
                    counts = [count(bucket, programs, shim) for shim in (False, True)]
                    print(f"  {kind:<9}{work:<32}{counts[0]}, {counts[1]}", flush=True)


def count(bucket, programs, shim):
    counts = []
    with bucket.mounted() as point:
        for code in programs:
            with bucket.counting() as requests:
                failed = bucket.jobs.run(code, point / point.name, shim=shim, check=shim).returncode
            counts.append("fails" if failed else len(requests))
    return counts

"""16 processes on two simulated hosts make 10,000 acquisitions with each backend, while holders are killed."""

import sys

from support.lock_stress import stress
from support.redis_server import redis_server

PROCESSES, ACQUISITIONS, KILLS = 16, 10_000, 20
# A waiter counts as starved when this many others got the lock before it.
STARVED = 50 * PROCESSES


def main(bench):
    failed = False
    with redis_server() as server:
        backends = {
            "lock files, no kernel locks": ("nolocks-37", {}, "auto"),
            "lock files over host-only locks": ("gcsfuse", {"subtype": "gcsfuse"}, "auto"),
            "lock files on Mountpoint": ("s3", {"fsname": "mountpoint-s3"}, "auto"),
            "Redis on rclone": ("rclone", {}, server.url),
        }
        print(f"\n{'':<34}acquisitions  overlaps  kills  fewest  most  longest wait  per second")
        for seed, (name, (profile, overrides, mode)) in enumerate(backends.items()):
            first = bench.mount(profile, **overrides)
            mounts = [first, bench.mount(profile, first.backing, **overrides)]
            env = {"FSSHIM_LOCKS": mode, "FSSHIM_LEASE": 3}
            outcome = stress(bench.jobs, mounts, PROCESSES, ACQUISITIONS, KILLS, seed, env=env)
            counts = [outcome.acquisitions[seat] for seat in range(PROCESSES)]
            print(
                f"  {name:<32}{sum(counts):>12}{outcome.overlaps:>10}{outcome.kills:>7}{min(counts):>8}"
                f"{max(counts):>6}{outcome.longest_wait:>8} turns{sum(counts) / outcome.seconds:>12.0f}",
                flush=True,
            )
            failed |= bool(outcome.overlaps) or outcome.longest_wait > STARVED or "LOST" in outcome.stderr
    if failed:
        sys.exit("a hold overlapped, a waiter starved or a live lock was broken")

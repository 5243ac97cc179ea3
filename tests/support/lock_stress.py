"""Processes on two simulated hosts fight over one lock while its holders are killed.

The hosts share one kernel, so its monotonic clock can judge their holds. fsshim itself never relies on that.
"""

import random
import time
from collections import Counter
from typing import NamedTuple

WORKER = """
import fcntl, os, random, sys, time

path, journal, seat, seed, family = sys.argv[1:]
lock = getattr(fcntl, family)
chance = random.Random(seed)
journal = os.open(journal, os.O_WRONLY | os.O_APPEND)

def note(event):
    os.write(journal, f"{time.monotonic()} {seat} {event}\\n".encode())

with open(path, "a+") as file:
    lock(file, fcntl.LOCK_SH)
print("ready")
input()
while not os.path.exists(f"{sys.argv[2]}.stop"):
    with open(path, "a+") as file:
        shared = chance.random() < 0.2
        note("wait")
        lock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        note("shared" if shared else "exclusive")
        try:
            os.unlink(f"{sys.argv[2]}.kill")
        except FileNotFoundError:
            time.sleep(chance.random() / 500)
        else:
            note("killed")
            os.kill(os.getpid(), 9)
        note("end")
        if chance.random() < 0.9:  # else the close releases it
            lock(file, fcntl.LOCK_UN)
"""


class Outcome(NamedTuple):
    acquisitions: Counter  # by seat; a killed worker's successor takes its seat
    overlaps: int
    kills: int
    longest_wait: float  # in other processes' acquisitions
    seconds: float
    stderr: str


def stress(jobs, mounts, processes, acquisitions, kills, seed, family="flock", **options):
    """`mounts` are one folder as two hosts see it. `options` are those of Jobs.start."""
    chance = random.Random(seed)
    journal = jobs.cwd / f"journal-{seed}"
    journal.touch()
    script = jobs.script(WORKER)

    def start(seat):
        arguments = [mounts[seat % 2].path / "contested", journal, seat, chance.random(), family]
        return jobs.start_python(script, *arguments, host=f"host{seat % 2}", **options)

    workers = [start(seat) for seat in range(processes)]
    for worker in workers:
        worker.expect("ready")
    for worker in workers:
        worker.send()
    killed, stderr = 0, ""
    kill_at = sorted(chance.sample(range(acquisitions * 3 // 4), kills))
    done, progress_at = 0, time.monotonic()
    while done < acquisitions or killed < kills:
        time.sleep(0.05)
        now_done = journal.read_bytes().count(b" end\n")
        done, progress_at = now_done, time.monotonic() if now_done > done else progress_at
        assert time.monotonic() - progress_at < 120, "nobody gets the lock"
        if kill_at and done >= kill_at[0] and killed + len(kill_at) == kills:
            kill_at.pop(0)
            journal.with_suffix(".kill").touch()
        for seat, worker in enumerate(workers):
            if worker.poll() is not None:
                assert worker.returncode == -9, worker.stderr
                killed, stderr = killed + 1, stderr + worker.stderr
                workers[seat] = start(seat)
                workers[seat].send()
    journal.with_suffix(".stop").touch()
    stderr += "".join(worker.finish().stderr for worker in workers)
    return judge(journal.read_text().splitlines(), stderr)


def judge(lines, stderr):
    events = sorted((float(at), int(seat), event) for at, seat, event in map(str.split, lines))
    counts, holders, waiting = Counter(), {}, {}
    overlaps = kills = longest_wait = 0
    for _, seat, event in events:
        if event == "wait":
            waiting[seat] = sum(counts.values())
        elif event in ("shared", "exclusive"):
            overlaps += bool(holders) and "exclusive" in (event, *holders.values())
            longest_wait = max(longest_wait, sum(counts.values()) - waiting[seat])
            holders[seat] = event
            counts[seat] += 1
        else:
            kills += event == "killed"
            del holders[seat]
    return Outcome(counts, overlaps, kills, longest_wait, events[-1][0] - events[0][0], stderr)

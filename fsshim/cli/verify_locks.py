"""Test whether locks at a path exclude other hosts.

Start it on several hosts at once, with srun, mpirun or ssh. The status is 0 if fsshim's locks held,
1 if they did not, and 2 if nothing could be shown.
"""

from __future__ import annotations

import argparse
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder that every host can write")


def run(arguments: argparse.Namespace) -> int:
    from ..locks import choice
    from . import trial

    result = trial.run(os.path.expanduser(arguments.path))
    lines = [f"{arguments.path}: {result.processes} processes on {result.hosts} host{'s' * (result.hosts > 1)}"]
    sound = True
    for (whose, family), rounds in result.rounds.items():
        overlaps = sum(outcomes.count(trial.GRANTED) > 1 for outcomes in rounds)
        if overlaps:
            verdict = f"OVERLAPPED in {overlaps} of {len(rounds)} rounds"
        elif any(trial.FAILED in outcomes for outcomes in rounds):
            verdict = "fails"
        elif not any(trial.GRANTED in outcomes for outcomes in rounds):
            verdict = "was never granted"
        else:
            verdict = f"no overlap in {len(rounds)} rounds"
        sound = sound and (whose == "kernel" or verdict.startswith("no overlap"))
        lines.append(f"  {f'{whose} {family}':<16}{verdict}")
    if not sound:
        lines.append(f"Advice: {choice.USE_REDIS}")
    elif result.hosts == 1:
        lines.append("All of them ran on one host, which shows nothing about others.")
    print("\n".join(lines))  # in one piece, since a launcher merges the hosts' output
    return 1 if not sound else 2 if result.hosts == 1 else 0

"""What the benchmarks share: real mounts, fresh interpreters, and figures taken side by side."""

import contextlib
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from support.jobs import Jobs
from support.mounts import mounted


class Bench:
    def __init__(self, stack):
        self._stack = stack
        self._numbers = itertools.count(1)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        self.jobs = stack.enter_context(Jobs(self.folder / "jobs"))

    def mount(self, profile, backing=None, **overrides):
        number = next(self._numbers)
        backing = backing or self.folder / f"backing{number}"
        return self._stack.enter_context(mounted(profile, backing, self.folder / f"mount{number}", **overrides))

    def figure(self, code, *args, **options):
        """Run a job, and return the JSON on its last line of output."""
        return json.loads(self.jobs.run(code, *args, timeout=1800, **options).stdout.splitlines()[-1])


@contextlib.contextmanager
def bench():
    with contextlib.ExitStack() as stack:
        yield Bench(stack)


def medians(contestants, rounds=5):
    """Call each of {name: function} in turn, so that a busy moment hits all alike. The first round warms up.

    The order changes every round: on a virtual machine, the memory that one has just freed is cheap for the next.
    """
    orders = itertools.islice(itertools.cycle(itertools.permutations(contestants)), rounds + 1)
    figures = [{name: contestants[name]() for name in order} for order in orders]
    return {name: statistics.median(taken[name] for taken in figures[1:]) for name in contestants}


def show(title, figures, baseline, unit="s", target=None):
    """Print {name: figure}, each with its ratio to `baseline`. `target` is the most that "fsshim" may have."""
    print(f"\n{title}")
    for name, figure in figures.items():
        ratio = figure / figures[baseline]
        verdict = f"  target {target}: {'met' if ratio <= target else 'MISSED'}" if target and name == "fsshim" else ""
        print(f"  {name:<34}{figure:>10.3f} {unit:<4}{ratio:>7.2f}x{verdict}", flush=True)

"""Generated programs are no worse off with fsshim than without. `scripts/never-worse` runs more of them."""

import itertools
from pathlib import Path

import pytest

from support.generated import programs, search
from support.generated.judge import Debts, Difference, Outcome, judge

CASES = list(itertools.product(["s3", "hdfs", "azureml", "databricks"], ["patches", "native"]))
PROGRAMS_EACH = 5
FOUND = Path(__file__).with_name("found_programs.txt")
# What the bare mount gets silently wrong between hosts, and fsshim leaves as it is. The script reports these too.
STANDING = {"s3": "rivals", "hdfs": "locks", "azureml": "locks", "databricks": "locks"}


@pytest.mark.parametrize("profile, door", CASES)
def test_no_generated_program_differs(tmp_path, profile, door):
    first = CASES.index((profile, door)) * PROGRAMS_EACH + 1
    with search.bench(profile, tmp_path) as bench:
        for program in map(programs.generate, range(first, first + PROGRAMS_EACH)):
            difference = bench.difference(program, door)
            if difference and difference.rule != STANDING[profile]:
                program, difference = bench.shrink(program, door, difference)
                pytest.fail(bench.describe(program, door, difference), pytrace=False)


@pytest.mark.parametrize("profile, door, program", search.printed(FOUND.read_text()))
def test_what_it_has_found_stays_fixed(tmp_path, profile, door, program):
    with search.bench(profile, tmp_path) as bench:
        difference = bench.difference(program, door)
        assert not difference, bench.describe(program, door, difference)


def test_a_printed_program_reads_back():
    for program in map(programs.generate, range(200)):
        assert programs.parse("\n".join(map(str, program))) == program


def test_shrinking_keeps_only_what_matters():
    program = next(each for each in map(programs.generate, itertools.count()) if len(set(each)) == len(each) > 15)
    needed = [program[3], program[9]]
    found = Difference("worse", len(program), *[None] * 4)
    bench = search.Bench("s3", None, None)
    bench.difference = lambda steps, _: all(step in steps for step in needed) and found
    assert bench.shrink(program, "patches", found)[0] == [*needed, program[-1]]


OK, REFUSED, STALE = ("ok", None), ("error", "EPERM"), ("ok", b"old")
UPDATE = programs.parse("""
    a1 open('f', 'a', 'r+b', 0)
    a1 log('f', 'new')
    a1 get('a')
    all end('SIGKILL')
""")
ANSWERS = [OK, OK, ("ok", b"new"), OK]


@pytest.mark.parametrize(
    "bare_works, answers, stored, rule",
    [
        (True, ANSWERS, b"new", None),
        (True, [REFUSED, *ANSWERS[1:]], b"new", "worse"),
        (True, ANSWERS, b"old", "worse"),
        (False, [OK, REFUSED, STALE, OK], b"old", None),
        (False, [OK, ("crash", "hung"), *ANSWERS[2:]], b"old", "crash"),
        (False, [OK, OK, STALE, OK], b"new", "silent"),
        (False, ANSWERS, b"old", None),  # it was killed before it had closed the file
        (False, ANSWERS, b"", "silent"),
    ],
)
def test_the_judge(bare_works, answers, stored, rule):
    debts = [Debts({"a": b"old"}, owes_rows) for owes_rows in (False, True)]
    for each in debts:
        for step, answer, data in zip(UPDATE, ANSWERS, [b"old", *[b"new"] * 3]):
            each.note(step, answer, {"a": 1}, {"a": data})
    disk = Outcome(ANSWERS, {"a": b"new"}, "", "")
    bare = disk if bare_works else Outcome([REFUSED] * 4, {"a": b"old"}, "", "")
    found = judge(UPDATE, "patches", disk, debts, Outcome(answers, {"a": stored}, "", ""), lambda: bare)
    assert (found and found.rule) == rule

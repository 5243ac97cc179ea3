"""All that docs/reference.md promised in an earlier release still works."""

import json
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / "programs" / "whole_reference.py"


def test_a_program_that_uses_the_whole_reference_runs_on_every_release(mount, jobs, releases):
    def run(name, variables):
        s3, no_locks = mount("s3"), mount("nolocks-38")
        env = {**variables, "FSSHIM_SCRATCH": jobs.scratch_of(name)}
        done = jobs.python(PROGRAM, s3.path, s3.backing, no_locks.path, shim=False, env=env, timeout=280)
        return json.loads(done.stdout)

    now = run("main", {})
    for name in "first", "second":
        then, folder = run(name, releases(name)), releases(name)["PYTHONPATH"]
        assert then["file"].startswith(folder) and not now["file"].startswith(folder)
        assert "/doctor/scratch/unpublished" in then["keys"]
        assert set(then["keys"]) - set(now["keys"]) == set()

"""Random sequences of file operations give the same results on each mount as on a disk."""

import os
from pathlib import Path

import pytest

from support.trees import DEFICIENT, contents, copies_in, files_in

PROGRAM = Path(__file__).parents[1] / "programs" / "random_operations.py"
# For a longer hunt than CI has time for.
SEED, EXAMPLES = os.environ.get("RANDOM_OPERATIONS", "1,12").split(",")


@pytest.mark.parametrize("profile", [*DEFICIENT, "healthy", "nolocks-38", "nfs4", "no-metadata"])
def test_a_mount_behaves_like_a_disk(profile, mount, jobs, tmp_path):
    m = mount(profile)
    jobs.python(PROGRAM, tmp_path, m.path, SEED, EXAMPLES, timeout=280)
    assert any(contents(tmp_path).values())
    assert contents(m.path) == contents(tmp_path)
    assert files_in(m.backing) == files_in(tmp_path)
    assert copies_in(jobs.scratch) == []

"""Calls on names in a job that has few descriptors left, or no room in scratch."""

import pytest

from support.circumstances import SMALL_SCRATCH
from support.trees import contents

CROWDED = """
    import os, resource, sys
    free, is_hard = int(sys.argv[1]), sys.argv[2] == "hard"
    logs = [open(f"run/{number}", "a") for number in range(30)]
    for log in logs:
        print("before", file=log, flush=True)
    limits = 160, 160 if is_hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    filling = []
    try:
        while True:
            filling.append(os.dup(1))
    except OSError:
        for _ in range(free):
            os.close(filling.pop())
    assert os.path.exists("other")
    os.unlink("other")
    os.rename("run", "moved")
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits
    for descriptor in filling:
        os.close(descriptor)
    for log in logs:
        print("after", file=log)
        log.close()
"""


@pytest.mark.parametrize(
    "profile, free, limit",
    [
        ("s3", 0, "soft"),
        ("s3", 16, "hard"),
        ("azureml", 16, "hard"),
        ("databricks", 8, "hard"),
        ("hdfs", 0, "hard"),
        ("hdfs", 2, "hard"),
    ],
)
def test_a_folder_with_many_open_files_is_renamed(mount, jobs, profile, free, limit):
    m = mount(profile)
    (m.backing / "run").mkdir()
    for name in ("other", *(f"run/{number}" for number in range(30))):
        (m.backing / name).write_text("old\n")
    jobs.run(CROWDED, free, limit, cwd=m.path)
    assert contents(m.backing) == {"moved": None, **{f"moved/{n}": b"old\nbefore\nafter\n" for n in range(30)}}


@pytest.mark.parametrize("profile", ["s3", "hdfs", "azureml"])
def test_moving_and_deleting_need_no_room_in_scratch(mount, jobs, profile):
    m = mount(profile)
    (m.backing / "run").mkdir()
    for name in ("run/old", "run/new", "run/other"):
        (m.backing / name).write_text(name)
    code = """
        import itertools, os, sys
        try:
            for number in itertools.count():
                with open(f"{os.environ['FSSHIM_SCRATCH']}/{number}", "wb") as file:
                    file.write(bytes(4096))
        except OSError:
            os.replace("run/new", "run/old")
            os.unlink("run/other")
            os.rename("run", "moved")
    """
    jobs.run(code, cwd=m.path, prefix=SMALL_SCRATCH)
    assert contents(m.backing) == {"moved": None, "moved/old": b"run/new"}

"""`fsshim run` as a container's first process. With NATIVE_UNDER_RUNC=1 the other files here run in one too."""

import shutil

import pytest

from support import supervised
from support.circumstances import NOBODY, open_to_all
from support.supervised import IN_A_CONTAINER, PROGRAMS, SUPERVISE, UNPATCHED
from support.trees import contents
from support.waiting import eventually

DOORS = {"run": ["-m", "fsshim", "run", "--"], "native": SUPERVISE}


def test_it_works_for_a_user_under_runc_with_a_default_profile(tmp_path):
    script = f"""
        grep -E '^(Uid|CapEff|CapBnd|Seccomp_filters)' /proc/1/status | tr -s '\t ' ' '
        python -c 'import ctypes; print(*(ctypes.CDLL(None).syscall(call, 1, 1, 0, 0, 0) for call in (312, 438)))'
        echo a > log; echo b >> log; mv log moved; ls
        exec 9> lock; flock 9; flock -n lock true || echo held; exec 9>&-; flock -n lock echo free
        mkdir calls; cd calls; {" ".join(UNPATCHED)} {PROGRAMS / "system_calls.py"}
    """
    with open_to_all("s3") as (m, jobs):
        wanted = jobs.python(PROGRAMS / "system_calls.py", shim=False, cwd=tmp_path).stdout
        options = {"cwd": m.path, "env": {"FSSHIM_LINKS": "copy"}, "prefix": supervised.under_runc(NOBODY)}
        said = supervised.shell(jobs, script, **options).stdout.split("\n", 8)
        assert said[:3] == [f"Uid:{f' {NOBODY}' * 4}", f"CapEff: {0:016}", f"CapBnd: {0:016}"]
        assert said[3:] == ["Seccomp_filters: 1", "-1 -1", "moved", "held", "free", wanted]
        assert (m.backing / "moved").read_text() == "a\nb\n"
        assert contents(m.backing / "calls") == contents(tmp_path)


@pytest.mark.parametrize("door", DOORS)
def test_orphans_are_reaped(door, jobs):
    script = """
        for orphan in 1 2 3; do (true & echo $! >> orphans); done
        for orphan in $(cat orphans); do while [ -e /proc/$orphan ]; do sleep 0.05; done; done
    """
    jobs.python(*DOORS[door], "sh", "-ec", script, shim=False, prefix=IN_A_CONTAINER, env=supervised.NEEDED, timeout=60)


LOGGING_CHILD = """
    import os, signal
    reading, writing = os.pipe()
    if not os.fork():
        with open("new", "a") as new, open("old", "a") as old:
            for row in "123":
                print(row, file=new, flush=True), print(row, file=old, flush=True)
            os.write(writing, b".")
            signal.pause()
    os.read(reading, 1)
    os._exit(0)
"""


@pytest.mark.parametrize(
    "door, python", [("run", "env FSSHIM=1 python"), ("native", "python"), ("native", "env FSSHIM=0 python")]
)
def test_the_command_exits_while_a_child_is_logging(door, python, mount, jobs):
    m = mount("s3")
    (m.backing / "old").write_text("0\n")
    jobs.python(
        *DOORS[door], *python.split(), jobs.script(LOGGING_CHILD), shim=False, prefix=IN_A_CONTAINER, cwd=m.path
    )
    shutil.rmtree(jobs.scratch)
    assert eventually(lambda: contents(m.backing) == {"new": b"1\n2\n3\n", "old": b"0\n1\n2\n3\n"}), contents(m.backing)


def test_the_command_exits_while_a_child_is_updating_a_file(mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_text("old")
    script = "exec 3<> file; printf N >&3; sleep 600 & exec 3>&-"
    supervised.shell(jobs, script, prefix=IN_A_CONTAINER, cwd=m.path)
    assert contents(m.backing) == {"file": b"Nld"}


def test_a_tree_can_be_removed_after_a_kill_during_an_upload(mount, jobs):
    m = mount("s3")
    (m.backing / "tree").mkdir()
    (m.backing / "tree/file").write_text("old")
    with m.pause(kinds="write", path="tree/*") as pause:
        job = supervised.start(jobs, "sh", "-c", "mv tree/file tree/moved", cwd=m.path, prefix=IN_A_CONTAINER)
        pause.wait(60)
        job.kill()
    job.finish(check=False)
    shutil.rmtree(jobs.scratch)
    supervised.shell(jobs, "rm -rf tree", cwd=m.path, host="next")
    assert contents(m.backing) == {}

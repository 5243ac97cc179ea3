"""What the doctor, and a job that has died, say about writers that have no patch."""

import errno
import json
from pathlib import Path

import pytest

WRITERS = Path(__file__).parents[1] / "programs" / "native_writers.py"
NATIVE = {"python": "native"}
HINT = "fsshim run --native"
LMDB = "import lmdb, sys; lmdb.open(sys.argv[1] + '/db').begin(write=True).commit()"
BROKEN_READER = "import lmdb, sys; open(sys.argv[1] + '/data').read(); raise KeyError('a fault of its own')"


def test_the_doctor_names_the_writers_that_fail_and_no_others(mount, jobs):
    paths = [mount(profile).path for profile in ("healthy", "s3", "hdfs", "azureml", "nolocks-37", "direct-io")]
    failed = json.loads(jobs.python(WRITERS, *paths, timeout=280, **NATIVE).stdout)
    found = json.loads(jobs.cli("doctor", "--json", *paths, timeout=280, **NATIVE).stdout)
    assert [[writer["name"] for writer in each["will_fail"]] for each in found["mounts"]] == failed
    assert failed[0] == [] and all(failed[1:]) and found["ok"]
    assert found["native"] == {"available": True, "obstacle": None, "recommended": True}


def test_a_failing_writer_changes_the_verdict_and_with_strict_the_status(mount, jobs):
    m = mount("azureml")
    plain, strict = (jobs.cli("doctor", m.path, *flag, check=False, **NATIVE) for flag in ([], ["--strict"]))
    assert (plain.returncode, strict.returncode) == (0, 1)
    for done in plain, strict:
        assert f"orbax will fail on {m.path}, which does not support rename" in done.stdout
        assert f"FSSHIM_LINKS=copy {HINT}" in done.stdout and "should work" not in done.stdout
    assert "A job should work here." in jobs.cli("doctor", ".", "--strict", **NATIVE).stdout


@pytest.mark.parametrize(
    "profile, code",
    [
        ("s3", LMDB),
        ("nolocks-37", "import duckdb, os, sys; os.chdir(sys.argv.pop()); duckdb.connect('db')"),
        ("azureml", "import deltalake, pyarrow as a, sys; deltalake.write_deltalake(sys.argv[1], a.table({'x': [1]}))"),
    ],
)
def test_a_job_that_dies_in_a_native_writer_gets_one_line(profile, code, mount, jobs):
    m = mount(profile)
    done = jobs.run(code, m.path, check=False, **NATIVE)
    assert done.returncode == 1 and done.stderr.count(HINT) == 1
    assert done.stderr.splitlines()[-1].startswith(f"fsshim: {m.path} does not support")


def test_other_endings_get_no_line(mount, jobs):
    deficient, healthy = mount("s3"), mount("healthy")
    refused = f"; raise OSError({errno.EINVAL}, 'Invalid argument')"
    for code, folder, env in [
        (LMDB + refused, healthy.path, {}),
        (LMDB + refused, jobs.cwd, {}),
        (LMDB, deficient.path, {"FSSHIM_NATIVE": 1}),
        ("import sys" + refused, deficient.path, {}),
        (f"import code; code.InteractiveInterpreter().runsource({LMDB!r})", deficient.path, {}),
    ]:
        done = jobs.run(code, folder, env=env, check=False, **NATIVE)
        assert "Traceback" in done.stderr and HINT not in done.stderr


def test_a_job_that_only_read_sets_off_no_probe(mount, jobs):
    m = mount("s3")
    (m.backing / "data").touch()
    assert "KeyError" in jobs.run(BROKEN_READER, m.path, check=False, **NATIVE).stderr
    assert m.log == []


# Perl stands for any program that no patch reaches.
MOVE = "perl -e 'open F, q(>), qq($ARGV[0]/a); close F; rename qq($ARGV[0]/a), qq($ARGV[0]/b) or exit 1'"


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run([*shlex.split(MOVE), folder], check=True)",
        "sys.exit(subprocess.call([*shlex.split(MOVE), '.'], cwd=folder))",
        "with open(os.devnull): exit(os.system(f'{MOVE} {folder}') and 1)",
        "assert os.system(MOVE + ' $OUT') == 0",
        "subprocess.run(['perl', '-e', 'exit 1'], env={**os.environ, 'PERL_CACHE': folder + '/cache'}, check=True)",
    ],
)
@pytest.mark.parametrize("launcher", [[], ["-m", "fsshim", "run", "--", "python"]])
def test_a_job_whose_child_failed_gets_one_line(code, launcher, mount, jobs):
    m = mount("s3" if "CACHE" in code else "azureml")
    script = jobs.script(f"import os, shlex, subprocess, sys\nMOVE, folder = {MOVE!r}, os.environ['OUT']\n{code}")
    done = jobs.python(*launcher, script, env={"OUT": m.path}, check=False)
    assert done.returncode == 1 and done.stderr.count(HINT) == 1
    assert done.stderr.splitlines()[-1].startswith(f"fsshim: {m.path} does not support rename")


def test_a_shell_script_gets_a_command_that_works(mount, jobs):
    m = mount("azureml")
    (jobs.cwd / "job.sh").write_text(f'{MOVE} "$OUT"')
    done = jobs.cli("run", "--", "sh", "job.sh", env={"OUT": m.path}, shim=False, check=False)
    command = done.stderr.split("`")[1].replace("COMMAND", "sh job.sh")
    jobs.run(f"import os; assert os.system({command!r}) == 0", env={"OUT": m.path}, shim=False)
    assert (m.backing / "b").exists()


def test_a_job_that_succeeded_or_did_not_use_the_mount_gets_no_line(mount, jobs):
    m = mount("s3")
    (m.backing / "data").touch()
    failing_child = f"import os, sys; os.system({MOVE!r} + ' $OUT')\n"
    for code, status in [
        (failing_child, 0),
        (failing_child + "try: sys.exit(1)\nexcept SystemExit: sys.exit(0)", 0),
        (failing_child + "try: sys.exit(1)\nexcept SystemExit: raise SystemExit", 0),
        (failing_child + "import threading; threading.Thread(target=sys.exit, args=[1]).start()", 0),
        ("import subprocess; subprocess.run(['false'], check=True)", 1),
        ("import sys; open(sys.argv[1] + '/data'); raise KeyError", 1),
    ]:
        done = jobs.cli(
            "run", "--", "python", "-c", code, *[m.path] * ("argv" in code), env={"OUT": m.path}, check=False
        )
        assert done.returncode == status and HINT not in done.stderr
    assert jobs.cli("run", "--", "false", env={"OUT": m.path}, check=False).stderr == ""


@pytest.mark.parametrize(
    "start",
    ["worker = Process(target=work); worker.start(); worker.join(); sys.exit(worker.exitcode)", "Pool(1).apply(work)"],
)
def test_a_job_whose_worker_failed_gets_one_line(start, mount, jobs):
    code = f"import sys\nfrom multiprocessing import Pool, Process\ndef work(): {LMDB}\n{start}"
    done = jobs.run(code, mount("s3").path, check=False, **NATIVE)
    assert done.returncode == 1 and done.stderr.count(HINT) == 1 and HINT in done.stderr.splitlines()[-1]

"""Runs the interpreter's own tests in a folder on a disk, on a bare mount and with fsshim, and compares them.

A test that passes on the disk and on the bare mount has to pass with fsshim. One that passes on the disk alone has to
pass or to fail with an error: a failed assertion there is listed, since it may be a silently wrong result.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from support.generated.running import DOORS
from support.jobs import Jobs
from support.mounts import mounted
from support.profiles import PROFILES

SUITES = ["test_os", "test_io", "test_shutil", "test_tempfile", "test_logging"]
SECONDS = 1800

# Each test has a folder of its own, or what one could not delete would fail the next.
RUNNER = """
    import importlib, os, sys, tempfile, unittest

    def each(suite):
        for test in suite:
            yield from each(test) if isinstance(test, unittest.TestSuite) else [test]

    if __name__ == "__main__":
        name, pattern, record = sys.argv[1:]
        top = os.getcwd()
        os.chdir(os.path.dirname(record))  # importing a suite tries out the working folder, and may fail on a mount
        for number, test in enumerate(each(unittest.defaultTestLoader.loadTestsFromName(f"test.{name}"))):
            if pattern in test.id():
                folder = os.path.join(top, str(number))
                os.mkdir(folder)
                open(os.path.join(folder, "keep"), "w").close()
                os.chdir(folder)
                os.environ["TMPDIR"] = tempfile.tempdir = folder
                result = unittest.TestSuite([test]).run(unittest.TestResult())
                problems = result.errors + result.failures
                verdict = "error" if result.errors else "failure" if problems else "skip" if result.skipped else "pass"
                with open(record, "a", errors="replace") as lines:
                    print(test.id(), verdict, repr(problems[0][1][-300:]) if problems else "", file=lines)
"""


def verdicts(suite, pattern, folder, door=None):
    """{test: (verdict, the end of its traceback)}"""
    wrapper, switch = DOORS[door] if door else ([], "0")
    folder.mkdir()
    (folder / "keep").write_text("In a bucket, a folder goes with its last file.")
    with Jobs() as jobs:
        record = jobs.cwd / "verdicts"
        record.touch()
        command = [*wrapper, "env", f"FSSHIM={switch}", "python"] if wrapper else []
        command += [jobs.script(RUNNER), suite, pattern, record]
        done = jobs.python(*command, shim=door == "patches", cwd=folder, check=False, timeout=SECONDS)
        found = {test: (verdict, text) for test, verdict, text in re.findall(r"(\S+) (\w+) (.*)", record.read_text())}
    return {**found, f"{suite}'s exit": ("error" if done.returncode else "pass", repr(done.stderr[-300:]))}


def differences(disk, bare, shimmed):
    for test in (test for test, (verdict, _) in disk.items() if verdict == "pass"):
        verdict, text = shimmed.get(test, ("missing", ""))
        without = bare.get(test, ["missing"])[0]
        if verdict != "pass" and without == "pass":
            yield "worse", test, text
        elif verdict == "failure" and without != "failure":
            yield "wrong", test, text


def main():
    parser = argparse.ArgumentParser(prog="scripts/never-worse cpython", description=__doc__)
    add = parser.add_argument
    add("--profile", nargs="+", choices=PROFILES, metavar="NAME", default=["s3", "hdfs", "azureml", "databricks"])
    add("--door", nargs="+", choices=DOORS, default=["patches", "native"])
    add("--suite", nargs="+", default=SUITES, help="modules of the interpreter's test package")
    add("--match", default="", metavar="TEXT", help="only the tests whose full names contain it")
    options, count = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name:
        for suite in options.suite:
            top = Path(name, suite)
            top.mkdir()
            disk = verdicts(suite, options.match, top / "disk")
            if len(disk) == 1:
                parser.error(f"no test of {suite} was found")
            for profile in options.profile:
                with mounted(profile, top / f"{profile}-store", top / profile) as mount:
                    bare = verdicts(suite, options.match, mount.path / "bare")
                    if len(bare) < len(disk):
                        print(f"# {suite}, {profile}: the bare run ended early: {bare[next(reversed(bare))][1]}")
                    for door in options.door:
                        shimmed = verdicts(suite, options.match, mount.path / door, door)
                        passed = [sum(each[0] == "pass" for each in run.values()) for run in (disk, bare, shimmed)]
                        print(
                            f"# {suite}, {profile}, {door}:",
                            "{} pass on the disk, {} bare, {} with fsshim".format(*passed),
                            flush=True,
                        )
                        for rule, test, text in differences(disk, bare, shimmed):
                            count += 1
                            print(rule, test, text, flush=True)
    return bool(count)


if __name__ == "__main__":
    sys.exit(main())

"""With fsshim on, CPython's own tests of the patched modules lose nothing on a healthy disk."""

import re

import pytest

from support import Unavailable

SUITES = "fcntl fileio os posix shutil pathlib tempfile zipfile mmap sqlite3 builtin".split()


def failures(jobs, suite, shim):
    done = jobs.python("-m", "test", "--verbose", f"test_{suite}", shim=shim, check=False, timeout=280)
    if "No module named" in done.stderr:
        raise Unavailable("this Python was installed without its test package")
    assert int(re.search(r"^Ran (\d+) tests", done.stdout, re.MULTILINE)[1]) > 0
    return set(re.findall(r"^(?:FAIL|ERROR): .*|.*altered the execution environment", done.stdout, re.MULTILINE))


@pytest.mark.parametrize("suite", SUITES)
def test_no_test_is_lost(suite, jobs):
    failed = failures(jobs, suite, shim=True)
    assert not failed or failed <= failures(jobs, suite, shim=False)

"""The earlier releases, taken from the repository's history."""

import functools
import subprocess
from pathlib import Path

import pytest

from support import Unavailable

COMMITS = {"first": "af6a5cc", "second": "5ffaac7"}


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """`releases("first")` gives the variables with which a job runs that release in place of this one."""

    @functools.cache
    def variables(name):
        folder = tmp_path_factory.mktemp(f"{name}-release")
        command = ["git", "archive", COMMITS[name], "fsshim", "sitecustomize"]
        try:
            archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"{COMMITS[name]} cannot be had from git; a shallow clone lacks it") from error
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return {"PYTHONPATH": str(folder)}

    return variables


@pytest.fixture(params=COMMITS)
def earlier(request, releases):
    """Those variables, for each release in turn."""
    return releases(request.param)

"""The first release, taken from the repository's history."""

import subprocess
from pathlib import Path

import pytest

from support import Unavailable

FIRST = "af6a5cc"


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    """The variables with which a job runs the first release in place of this one."""
    folder = tmp_path_factory.mktemp("first-release")
    command = ["git", "archive", FIRST, "fsshim", "sitecustomize"]
    try:
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"{FIRST} cannot be had from git; a shallow clone lacks it") from error
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder)}

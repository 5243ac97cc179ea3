"""Finds the interpreters and programs that noxfile.py builds."""

import os
import sys
from pathlib import Path

from support import Unavailable

ENVIRONMENTS = Path(__file__).resolve().parents[2] / ".nox"
NAMES = [file.stem for file in (ENVIRONMENTS.parent / "tests" / "requirements").glob("*.txt")]
# Under scripts/test --quick, one small environment stands in for the current one, and there is no other.
IS_QUICK = Path(sys.prefix).resolve() == (ENVIRONMENTS / "quick").resolve()


def interpreter(name):
    """The Python of a named environment. A path stands for itself."""
    if name not in NAMES:
        assert os.sep in str(name), f"{name!r} is neither a path nor one of {NAMES}"
        return Path(name)
    return program(name, "python")


def program(environment, name):
    if IS_QUICK:
        if environment != "current":
            raise Unavailable(f"a quick run has no {environment} environment")
        environment = "quick"
    failure = ENVIRONMENTS / f"{environment}.unavailable"
    if failure.exists():
        raise Unavailable(f"the {environment} environment could not be built: {failure.read_text()}")
    path = ENVIRONMENTS / environment / "bin" / name
    if not path.exists():
        raise Unavailable(f"the {environment} environment is missing; scripts/test builds it")
    return path

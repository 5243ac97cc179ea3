"""Finds the interpreters that noxfile.py builds."""

import os
from pathlib import Path

from support import Unavailable

ENVIRONMENTS = Path(__file__).resolve().parents[2] / ".nox"
NAMES = [file.stem for file in (ENVIRONMENTS.parent / "tests" / "requirements").glob("*.txt")]


def interpreter(name):
    """The Python of a named environment. A path stands for itself."""
    if name not in NAMES:
        assert os.sep in str(name), f"{name!r} is neither a path nor one of {NAMES}"
        return Path(name)
    failure = ENVIRONMENTS / f"{name}.unavailable"
    if failure.exists():
        raise Unavailable(f"the {name} environment could not be built: {failure.read_text()}")
    python = ENVIRONMENTS / name / "bin" / "python"
    if not python.exists():
        raise Unavailable(f"the {name} environment is missing; scripts/test builds it")
    return python

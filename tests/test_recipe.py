"""The recipe for adding a library, followed to the letter on a copy of the package."""

import re
import shutil
import textwrap
from pathlib import Path

import pytest

from support.trees import contents, copies_in

PROJECT = Path(__file__).resolve().parents[1]
PLOTTER = """
import ctypes

libc = ctypes.CDLL(None)


def save(path, fails=False):
    descriptor = libc.creat(path.encode(), 0o666)
    libc.write(descriptor, b"????body", 8)
    written = libc.pwrite(descriptor, b"head", 4, ctypes.c_long(0))
    libc.close(descriptor)
    if fails or written != 4:
        raise RuntimeError("could not save")
"""
SAVE = "import plotter, sys; plotter.save(*sys.argv[1:])"


@pytest.fixture
def extended(tmp_path):
    recipe = (PROJECT / "docs" / "architecture.md").read_text().partition("## Adding a library")[2]
    module, row = map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", recipe, re.DOTALL))
    package = Path(shutil.copytree(PROJECT / "fsshim", tmp_path / "fsshim"))
    (package / "patches" / "plotter.py").write_text(module)
    table = package / "activation" / "libraries.py"
    table.write_text(table.read_text().replace("\nPATCHED = (\n", f"\nPATCHED = (\n{row},"))
    (tmp_path / "plotter.py").write_text(PLOTTER)
    return {"PYTHONPATH": tmp_path}


def test_one_module_and_one_row_cover_a_library(extended, mount, jobs):
    m = mount("s3")
    assert jobs.run(SAVE, m.path / "plot", env=extended, shim=False, check=False).returncode == 1
    assert jobs.run(SAVE, m.path / "plot", env={**extended, "FSSHIM_DISABLE": "plotter"}, check=False).returncode == 1
    jobs.run(SAVE, m.path / "plot", env=extended)
    assert contents(m.backing) == {"plot": b"headbody"} and copies_in(jobs.scratch) == []


def test_a_save_that_raises_costs_neither_version(extended, mount, jobs):
    m = mount("s3")
    (m.backing / "plot").write_bytes(b"old")
    done = jobs.run(SAVE, m.path / "plot", "fails", env=extended, check=False)
    (kept,) = copies_in(jobs.scratch)
    assert kept.read_bytes() == b"headbody" and str(kept) in done.stderr
    assert contents(m.backing) == {"plot": b"old"}

"""Imports run downward only, with no cycle."""

import ast
from pathlib import Path

import pytest
from graphlib import TopologicalSorter

from fsshim.base import lifecycle
from support.imports import import_graph

PACKAGE = Path(__file__).resolve().parents[1] / "fsshim"
GRAPH = import_graph(PACKAGE)
# From the bottom up. The parts on one line are side by side.
LAYERS = [
    "base",
    "filesystem",
    "locks",
    "publish",
    "files",
    "copies",
    "calls",
    "sessions",
    "patches native",
    "activation",
    "cli",
    "auto __main__",
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}
LIBRARIES = {"h5py", "keras", "netCDF4", "numpy", "portalocker", "safetensors", "tables", "tensorflow", "torch"}


def imports_of(part):
    for module, imported in GRAPH.items():
        if module.split(".")[1:2] == [part]:
            yield from ((module.split("."), name.split(".")) for name in sorted(imported))


def test_every_part_has_a_layer():
    assert {module.split(".")[1] for module in GRAPH if "." in module} <= set(HEIGHT)


@pytest.mark.parametrize("part", HEIGHT)
def test_imports_run_downward(part):
    for own, name in imports_of(part):
        complaint = f"{'.'.join(own)} imports {'.'.join(name)}"
        if name[0] == "fsshim" and name[1:]:
            assert HEIGHT[name[1]] <= HEIGHT[part], complaint
        assert part == "patches" or name[0] not in LIBRARIES, complaint


def test_no_patch_needs_another():
    for own, name in imports_of("patches"):
        assert name[:2] != own[:2] or name[2:3] in ([], own[2:3]), f"{'.'.join(own)} imports {'.'.join(name)}"


def test_imports_have_no_cycle():
    order = list(TopologicalSorter(GRAPH).static_order())  # its CycleError names the modules
    assert order.index("fsshim.base.runtime") < order.index("fsshim.cli")


def test_every_step_of_exit_and_fork_exists():
    steps = {step for name, steps in vars(lifecycle).items() if name.isupper() and steps for step in steps}
    for module, _, function in (step.partition(":") for step in steps):
        tree = ast.parse(path_of(f"fsshim.{module}").read_text())
        assert function in [node.name for node in tree.body if isinstance(node, ast.FunctionDef)], module


def path_of(module):
    base = PACKAGE.parent.joinpath(*module.split("."))
    return base / "__init__.py" if base.is_dir() else base.with_suffix(".py")

"""Imports run downward only, with no cycle, and each kind of state has one owner."""

import ast
import re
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
CORE = ("filesystem/", "locks/", "publish/", "files/", "copies/", "calls/")
PATCHED = re.compile(
    r"open|io\.open|mmap\.mmap|fcntl\.\w+|time\.(sleep|time|monotonic)(_ns)?|os\.path\.(is[dfl]\w+|l?exists|get\w+|realpath)"
    r"|os\.(open|close|l?stat|access|listdir|scandir|rename|replace|unlink|remove|rmdir|mkdir|makedirs|read|write)"
)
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


def nodes(kind, but=()):
    """Each node of a kind in the package, with the name of its file."""
    for path in sorted(PACKAGE.rglob("*.py")):
        name = str(path.relative_to(PACKAGE))
        if not name.startswith(tuple(but)):
            yield from ((name, node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind))


def test_one_file_assigns_to_a_ledger():
    stores = [(name, node) for name, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    assert [f"{name}:{node.lineno}" for name, node in stores if ast.unparse(node.value).endswith("ledger")] == []


def test_the_real_calls_come_from_one_store():
    imports = [(name, alias.name) for name, node in nodes(ast.Import, but=["base/system.py"]) for alias in node.names]
    imports += [(name, node.module) for name, node in nodes(ast.ImportFrom, but=["base/system.py"])]
    assert [name for name, module in imports if module == "posix"] == []
    # TensorFlow's sessions are wrapt's proxies.
    attributes = nodes(ast.Attribute, but=["base/patcher.py", "patches/tensorflow/sessions.py"])
    assert [f"{name}:{node.lineno}" for name, node in attributes if node.attr == "__wrapped__"] == []


def test_the_core_calls_nothing_that_is_patched_or_frozen():
    core = [(name, ast.unparse(node.func)) for name, node in nodes(ast.Call) if name.startswith(CORE)]
    assert sorted({(name, call) for name, call in core if PATCHED.fullmatch(call)}) == []


def path_of(module):
    base = PACKAGE.parent.joinpath(*module.split("."))
    return base / "__init__.py" if base.is_dir() else base.with_suffix(".py")

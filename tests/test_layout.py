"""Imports run downward only."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "fsshim"
LAYERS = "settings errors pathnames report runtime patcher filesystem locks publishing staging calls".split()
LAYERS += ["sessions", "patches", "native", "activation", "cli"]
LIBRARIES = {"h5py", "keras", "netCDF4", "numpy", "portalocker", "safetensors", "tables", "tensorflow", "torch"}
MODULES = [
    path for path in sorted(PACKAGE.rglob("*.py")) if path.relative_to(PACKAGE).with_suffix("").parts[0] in LAYERS
]


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_downward(layer):
    for path in MODULES:
        own = path.relative_to(PACKAGE).with_suffix("").parts
        for name in imports(path) if own[0] == layer else ():
            if name[0] == "fsshim" and name[1] in LAYERS:
                assert LAYERS.index(name[1]) <= LAYERS.index(layer), f"{path} imports {name}"
                assert name[1] != "patches" or layer != "patches" or name[2] == own[1], f"{path} imports {name}"
            assert layer == "patches" or name[0] not in LIBRARIES, f"{path} imports {name}"

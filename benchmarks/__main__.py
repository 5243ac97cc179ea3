"""Runs the named benchmarks, or all of them. Each is a module here with `main(bench)`."""

import importlib
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from benchmarks.harness import bench  # noqa: E402

available = sorted(path.stem for path in HERE.glob("[a-z]*.py") if path.stem != "harness")
if set(sys.argv[1:]) - set(available):
    sys.exit(f"the benchmarks are {', '.join(available)}")
for name in sys.argv[1:] or available:
    with bench() as fresh:
        importlib.import_module(f"benchmarks.{name}").main(fresh)

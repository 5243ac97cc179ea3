"""The check for import cycles sees the one that the first release had."""

from pathlib import Path

import pytest
from graphlib import CycleError, TopologicalSorter

from support.imports import import_graph


def test_the_first_release_had_an_import_cycle(releases):
    graph = import_graph(Path(releases("first")["PYTHONPATH"], "fsshim"))
    with pytest.raises(CycleError):
        TopologicalSorter({name: graph[name] for name in graph if name.startswith("fsshim.fallbacks.")}).prepare()

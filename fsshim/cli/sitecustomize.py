"""Print the folder that switches fsshim on when it is on PYTHONPATH."""

from __future__ import annotations

import argparse

from ..activation import children


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    print(children.sitecustomize_folder())
    return 0

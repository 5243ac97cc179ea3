"""Finish or roll back work that was interrupted.

With PATH, from what is on the mount below it. Without, publish what dead processes left in scratch.
The status is 1 if something needs a person's attention.
"""

from __future__ import annotations

import argparse
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", nargs="?", help="a folder or a file on the mount")
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and change nothing")


def run(arguments: argparse.Namespace) -> int:
    from ..publish import recovery
    from . import rescue

    if arguments.path is None:
        outcomes = rescue.from_scratch(arguments.dry_run)
    else:
        outcomes = rescue.from_mount(os.path.expanduser(arguments.path), arguments.dry_run)
    results = set()
    for outcome in outcomes:
        would = arguments.dry_run and outcome.result not in (recovery.IN_PROGRESS, recovery.LEFT, recovery.FAILED)
        print(f"{outcome.path}: {'would be ' * would}{outcome.result}: {outcome.detail}", flush=True)
        results.add(outcome.result)
    if not results:
        print("nothing to recover")
    return int(bool(results & {recovery.LEFT, recovery.FAILED}))

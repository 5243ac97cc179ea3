"""Publish what dead jobs left in this node's scratch: one's own or, for root, each user's as that user.

Live jobs are left alone. The status is 1 if something needs a person's attention.
"""

from __future__ import annotations

import argparse

from ..publish import recovery
from . import owners, tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    owners.add_folders(parser)


def run(arguments: argparse.Namespace) -> int:
    results = set()
    for root, outcome in owners.recover_each(arguments.folders, dry_run=False):
        print(tables.printable(f"{root.user}: {outcome.path}: {outcome.result}: {outcome.detail}"), flush=True)
        results.add(outcome.result)
    if not results:
        print("nothing is pending")
    return int(bool(results & {recovery.LEFT, recovery.FAILED}))

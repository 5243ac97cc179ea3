"""List the work in this node's scratch that has not reached its mount: one's own or, for root, every user's."""

from __future__ import annotations

import argparse
import json

from ..publish import recovery
from . import owners, tables

FORMAT = 1
_STATES = {recovery.IN_PROGRESS: "in progress", recovery.LEFT: "left alone", recovery.FAILED: "failed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    owners.add_folders(parser)
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")


def run(arguments: argparse.Namespace) -> int:
    work = [
        {
            "user": root.user,
            "scratch": root.path,
            "state": _STATES.get(outcome.result, "waiting"),
            "path": outcome.path,
            "detail": outcome.detail if outcome.result in _STATES else f"would be {outcome.result}: {outcome.detail}",
        }
        for root, outcome in owners.recover_each(arguments.folders, dry_run=True)
    ]
    if arguments.json:
        print(json.dumps({"version": FORMAT, "pending": work}, indent=2))
    elif work:
        columns = ("user", "state", "path", "detail")
        tables.show([name.upper() for name in columns], [[each[name] for name in columns] for each in work])
    else:
        print("nothing is pending")
    return int(any(each["state"] == "failed" for each in work))

"""Test what the filesystem at a path can do."""

from __future__ import annotations

import argparse
import json

from . import survey

_SCOPES = {"fails": "fails", "host": "this host only", "cluster": "across hosts", "unknown": "unknown"}
_STRATEGIES = {
    "kernel": "the kernel's lock",
    "files": "lock files",
    "redis": "Redis",
    "local": "a lock on this host",
    "off": "no lock at all",
    "refused": "nothing, and refuses the lock",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder, or a file in one")
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")


def run(arguments: argparse.Namespace) -> int:
    found = survey.survey(arguments.path)
    if arguments.json:
        print(json.dumps(found, indent=2))
        return 0
    mount = found["mount"]
    print(f"{found['path']} is on {mount['point']} ({mount['kind']}, type {mount['type']})\n")
    for name, answer in found["capabilities"].items():
        verdict = {True: "yes", False: "no", None: "could not test"}[answer["supported"]]
        remarks = [answer["detail"], answer["source"] if answer["source"] != "probed" else None]
        print(f"  {name:<20}{verdict:<16}{'; '.join(filter(None, remarks))}".rstrip())
    print()
    for family, lock in found["locks"].items():
        print(f"{family} scope: {_SCOPES[lock['scope']]}; fsshim uses {_STRATEGIES[lock['strategy']]}")
    for advice in dict.fromkeys([*(lock["advice"] for lock in found["locks"].values()), found["advice"]]):
        if advice:
            print(f"Advice: {advice}")
    return 0

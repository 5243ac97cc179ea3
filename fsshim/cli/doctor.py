"""Say whether a job will work here.

With no PATH, look at the working directory, the home folder and the usual ML caches.
The status is 0 if it should work, and 1 if something would break that fsshim does not cover as it is set up.
Installed libraries that have no patch and will fail are named, but count only with --strict.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import textwrap
from typing import Any

from ..base import report, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="*", help="a folder that the job uses")
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")
    parser.add_argument("--strict", action="store_true", help="also fail if an installed library will fail")


def run(arguments: argparse.Namespace) -> int:
    from . import diagnosis

    found = diagnosis.diagnose(arguments.paths, arguments.strict)
    if arguments.json:
        print(json.dumps(found, indent=2))
    else:
        _print_interpreter(found)
        for mount in found["mounts"]:
            _print_mount(mount)
        _print_verdict(found)
    return int(not found["ok"])


def _print_verdict(found: dict[str, Any]) -> None:
    failing = [writer for mount in found["mounts"] for writer in mount["will_fail"]]
    if not found["ok"]:
        print("\nA job may fail here:")
    else:
        print("\nfsshim covers other jobs here, but:" if failing else "\nA job should work here.")
    for problem in dict.fromkeys([*found["problems"], *(writer["why"] for writer in failing)]):
        print(f"  {problem}")
    cures = [writer["cure"] for writer in failing if writer["cure"]]
    if found["native"]["recommended"]:
        print(f"Start such a job with `{max(cures, key=len)} -- COMMAND`.")
    elif cures:
        print("Give those libraries a folder from fsshim.stage, or one on a local disk.")


def _print_interpreter(found: dict[str, Any]) -> None:
    state = f"on, through {found['activated_by']}" if found["active"] else "off (FSSHIM=1 switches it on)"
    print(f"fsshim {found['fsshim']} in {found['python']} is {state}")
    for label, patched in (("patches", True), ("no patch", False)):
        names = [f"{entry['name']} {entry['version']}" for entry in found["libraries"] if entry["patched"] == patched]
        _row(label, ", ".join(["the standard library"] * patched + names))
    obstacle = found["native"]["obstacle"]
    _row("run --native", f"not available: {obstacle}" if obstacle else "available")
    scratch = found["scratch"]
    _row("scratch", scratch["problem"] or f"{scratch['path']}, {scratch['free_bytes'] / 2**30:.1f} GiB free")
    if scratch["unpublished"]:
        _row("", f"{scratch['unpublished']} finished file(s) never reached a mount: run `{report.command('recover')}`")


def _print_mount(mount: dict[str, Any]) -> None:
    names = [path if os.path.exists(os.path.expanduser(path)) else f"{path} (not there yet)" for path in mount["paths"]]
    print(f"\n{', '.join(names)}: on {mount['point']} ({mount['kind']}{', read-only' * mount['read_only']})")
    lacks = ", ".join(settings.CAPABILITIES[name] for name in mount["lacks"])
    _row("lacks", lacks or ("" if mount["untested"] else "nothing"))
    _row("untested", ", ".join(mount["untested"]))
    for index, hazard in enumerate(mount["would_break"]):
        remedy = f": fsshim {hazard['fsshim']}" if hazard["fsshim"] else ""
        _row("" if index else "would break", hazard["what"] + remedy)
    _row("not fixed", "; ".join(mount["not_fixed"]))
    _row("advice", "; ".join(mount["advice"]))


def _row(label: str, text: str) -> None:
    if text:
        width = max(shutil.get_terminal_size((100, 24)).columns, 60)
        lines = textwrap.wrap(text, width - 15, break_long_words=False, break_on_hyphens=False)
        print(f"  {label:<13}" + f"\n{'':15}".join(lines))

"""Say whether a job will work here.

With no PATH, look at the working directory, the home folder and the usual ML caches.
The status is 0 if Python will be served, and 1 if something would break that fsshim does not cover as it is set up.
Native code that would not be served is reported too, but counts only with --strict.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import textwrap
from typing import Any

from ..base.capabilities import CAPABILITIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="*", help="a folder that the job uses")
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")
    parser.add_argument("--strict", action="store_true", help="also fail if native code would not be served")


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
    if not found["ok"]:
        print("\nA job may fail here:")
    else:
        print("\nPython's own file calls will work here, but:" if found["warnings"] else "\nA job should work here.")
    for problem in dict.fromkeys([*found["problems"], *found["warnings"]]):
        print(f"  {problem}")
    cures = [mount["native_command"] for mount in found["mounts"] if mount["native_command"]]
    if found["native"]["recommended"]:
        print(f"To serve every program, start the job with `{max(cures, key=len)} -- COMMAND`.")
    elif cures:
        print("Give native code a folder from fsshim.stage, or one on a local disk.")


def _print_interpreter(found: dict[str, Any]) -> None:
    state = f"{'only reporting' if found['reporting'] else 'on'}, through {found['activated_by']}"
    state = state if found["active"] else f"off ({found['why_off'] or 'FSSHIM=1 switches it on'})"
    print(f"fsshim {found['fsshim']} in {found['python']} is {state}")
    for label, patched in (("patches", True), ("no patch", False)):
        names = [f"{entry['name']} {entry['version']}" for entry in found["libraries"] if entry["patched"] == patched]
        _row(label, ", ".join(["the standard library"] * patched + names))
    obstacle = found["native"]["obstacle"]
    _row(
        "run --native",
        f"not available: {obstacle}" if obstacle else "" if found["native"]["recommended"] else "available",
    )
    scratch = found["scratch"]
    _row("scratch", scratch["problem"] or f"{scratch['path']}, {scratch['free_bytes'] / 2**30:.1f} GiB free")
    if scratch["lost"]:
        _row("", f"will not outlive the job: {scratch['lost']}")


def _print_mount(mount: dict[str, Any]) -> None:
    missing = [path for path in mount["paths"] if mount["served"] and not os.path.exists(os.path.expanduser(path))]
    names = [path + " (not there yet)" * (path in missing) for path in mount["paths"]]
    print(f"\n{', '.join(names)}: on {mount['point']} ({mount['kind']}{', read-only' * mount['read_only']})")
    lacks = ", ".join(CAPABILITIES[name] for name in mount["lacks"])
    _row("lacks", lacks or ("" if mount["untested"] or not mount["served"] else "nothing"))
    _row("untested", ", ".join(mount["untested"]))
    for index, hazard in enumerate(mount["would_break"]):
        remedy = f": fsshim {hazard['fsshim']}" if hazard["fsshim"] else ""
        _row("" if index else "would break", hazard["what"] + remedy)
    _row("not fixed", "; ".join(mount["not_fixed"]))
    if mount["watchers_hear_other_hosts"] is False:
        _row("watchers", "inotify misses other hosts' changes: make file watchers poll")
    _row("advice", "; ".join(mount["advice"]))


def _row(label: str, text: str) -> None:
    if text:
        width = max(shutil.get_terminal_size((100, 24)).columns, 60)
        lines = textwrap.wrap(text, width - 15, break_long_words=False, break_on_hyphens=False)
        print(f"  {label:<13}" + f"\n{'':15}".join(lines))

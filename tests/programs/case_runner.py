"""Runs a program's cases, each in a folder of its own, and ends with status 1 if any of them failed.

    PROGRAM run FOLDER...     do the work of each case, then check it
    PROGRAM check FOLDER...   only check what an earlier run left

`check_NAME` checks the case `NAME`. The variable CASES, with commas between names, narrows the cases.
"""

import os
import sys
import traceback


def main(functions):
    action, *folders = sys.argv[1:]
    names = [name[len("check_") :] for name in functions if name.startswith("check_")]
    if os.environ.get("CASES"):
        names = os.environ["CASES"].split(",")
    failed = []
    for folder in folders:
        for name in names:
            here = os.path.join(folder, name)
            print(here, flush=True)
            try:
                if action == "run":
                    os.makedirs(here)
                    functions[name](here)
                functions[f"check_{name}"](here)
            except Exception:
                traceback.print_exc()
                failed.append(here)
    sys.exit(f"failed: {failed}" if failed else 0)

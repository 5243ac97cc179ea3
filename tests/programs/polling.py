"""`polling.py FOLDER THE-SAME-ON-ANOTHER-HOST` prints how many ways of polling miss a new name for two seconds."""

import os
import pathlib
import sys
import time


def opens(path):
    try:
        open(path).close()
    except FileNotFoundError:
        return False
    return True


def lists(path):
    try:
        return os.listdir(os.path.dirname(path))
    except FileNotFoundError:
        return False


ways = {
    "exists/batch": os.path.exists,
    "isfile/batch": lambda path: pathlib.Path(path).is_file(),
    "access/batch": lambda path: os.access(path, os.F_OK),
    "open/batch": opens,
    "below/new/batch": os.path.exists,
    "listdir/new/batch": lists,
}
here, there = sys.argv[1:]
assert not any(way(f"{here}/{name}") for name, way in ways.items())
for name in ways:
    os.system(f"mkdir -p {there}/{os.path.dirname(name)} && echo x > {there}/new && mv {there}/new {there}/{name}")
for _ in range(8):
    time.sleep(0.25)
    ways = {name: way for name, way in ways.items() if not way(f"{here}/{name}")}
print(len(ways))

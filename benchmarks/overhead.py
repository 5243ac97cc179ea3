"""What fsshim costs where it has nothing to do: interpreter start, open and close, and writing straight through."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import medians, show

PROJECT = Path(__file__).resolve().parents[1]

OPEN_AND_CLOSE = """
    import sys, timeit
    open("file", "w").close()
    loop = timeit.Timer(f"open('file', {sys.argv[1]!r}).close()")
    print(min(loop.repeat(20, 500)) / 500 * 1e6)
"""
SEQUENTIAL_WRITE = """
    import os, sys, time
    block = os.urandom(int(sys.argv[2]))
    open(sys.argv[1], "wb").close()
    started = time.perf_counter()
    with open(sys.argv[1], "wb") as file:
        for _ in range((256 << 20) // len(block)):
            file.write(block)
    print(time.perf_counter() - started)
    os.unlink(sys.argv[1])
"""


def main(bench):
    start(bench)
    open_and_close(bench, "")
    hdfs = bench.mount("hdfs")
    open_and_close(bench, ", with a FUSE mount up")
    for block in (1 << 20, 64 << 10):
        figures = medians(off_and_on(bench, SEQUENTIAL_WRITE, hdfs.path / "file", block), rounds=9)
        show(f"256 MiB in writes of {block >> 10} KiB to the HDFS profile", figures, "plain", target=1.05)


def open_and_close(bench, remark):
    for mode in ("r", "rb", "w"):
        figures = medians(off_and_on(bench, OPEN_AND_CLOSE, mode), rounds=7)
        show(f"open({mode!r}) and close on a local disk{remark}", figures, "plain", "us", target=1.25)


def off_and_on(bench, code, *args):
    return {name: functools.partial(bench.figure, code, *args, shim=name == "fsshim") for name in ("plain", "fsshim")}


def start(bench):
    # An empty environment, where nothing else pads the time that fsshim is compared with.
    python = bench.folder / "venv" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", PROJECT], check=True)

    def measure(switch):
        started = time.perf_counter()
        subprocess.run([python, "-c", "pass"], env={**os.environ, "FSSHIM": switch}, cwd=bench.folder, check=True)
        return (time.perf_counter() - started) * 1000

    figures = medians({"plain": lambda: measure("0"), "fsshim": lambda: measure("1")}, rounds=200)
    show("python -c pass", figures, "plain", "ms", target=1.15)

"""What `fsshim run --native` costs, against the same job with no fsshim at all."""

import functools
import json
import os
import time
from pathlib import Path

from benchmarks.harness import medians, show
from support import supervised

TRAPPED_CALL = """
    import posix, sys, timeit
    print(min(timeit.repeat(lambda: posix.stat(sys.argv[1]), number=2000, repeat=5)) / 2000 * 1e6)
"""
IMPORT = """
    import time
    started = time.perf_counter()
    import torch
    print(time.perf_counter() - started)
"""
READ = """
    import sys, time
    block = bytearray(1 << 20)
    time.sleep(0.5)  # start-up is measured by itself
    started = time.perf_counter()
    with open(sys.argv[1], "rb", 0) as file:
        while file.readinto(block):
            pass
    print(time.perf_counter() - started)
"""
EPOCH = """
    import glob, io, sys, time
    import numpy as np, torch
    from PIL import Image
    class Pictures(torch.utils.data.Dataset):
        names = sorted(glob.glob(sys.argv[1] + "/*"))
        def __len__(self):
            return len(self.names)
        def __getitem__(self, index):
            with open(self.names[index], "rb") as file:
                if sys.argv[2] == "raw":
                    return torch.frombuffer(bytearray(file.read())[:1024], dtype=torch.uint8)
                return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1).float() / 255
    loader = torch.utils.data.DataLoader(Pictures(), batch_size=64, num_workers=2)
    def epoch():
        started = time.perf_counter()
        sum(map(len, loader))
        return time.perf_counter() - started
    print(min(epoch() for _ in range(3)))
"""
BUSY = """
    import fcntl, os, sys
    for number in range(1000):
        with open(f"{sys.argv[1]}/new", "w+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(bytes(100 if number else 256 << 20))
        os.rename(f"{sys.argv[1]}/new", f"{sys.argv[1]}/{number % 10}")
    print("done")
    input()
"""


def main(bench):
    # The real mount caches names and pages too.
    hdfs = bench.mount("hdfs-defaults", release_delay=0)
    with open(hdfs.backing / "large", "wb") as file:
        file.write(os.urandom(256 << 20))
    for folder in (bench.folder, hdfs.backing):
        make_pictures(folder / "pictures")

    for place, path in (("a local disk", __file__), ("the HDFS profile", hdfs.path / "large")):
        show(f"One trapped stat on {place}", compare(bench, TRAPPED_CALL, path), "plain", "us")
    show("import torch", compare(bench, IMPORT, rounds=5), "plain", target=1.15)
    show("A whole command that does nothing", whole_command(bench, "pass"), "plain")
    show(
        "Reading 256 MiB from the HDFS profile",
        compare(bench, READ, hdfs.path / "large", rounds=11),
        "plain",
        target=1.02,
    )
    for place, folder in (("a local disk", bench.folder), ("the HDFS profile", hdfs.path)):
        for kind, what in (("decoded", "decoding"), ("raw", "only reading")):
            figures = compare(bench, EPOCH, folder / "pictures", kind, rounds=3)
            show(f"A DataLoader epoch, {what} 2,000 JPEGs of 64 x 64 on {place}", figures, "plain", target=1.25)
    memory(bench)


def compare(bench, code, *args, rounds=5):
    def native():
        done = supervised.run(bench.jobs, "python", bench.jobs.script(code), *args)
        return json.loads(done.stdout.splitlines()[-1])

    return medians({"plain": functools.partial(bench.figure, code, *args, shim=False), "fsshim": native}, rounds)


def whole_command(bench, code):
    def measure(*prefix):
        started = time.perf_counter()
        bench.jobs.python(*prefix, "-c", code, shim=False)
        return time.perf_counter() - started

    return medians({"plain": measure, "fsshim": lambda: measure(*supervised.SUPERVISE, "python")}, rounds=11)


def make_pictures(folder):
    from PIL import Image

    folder.mkdir()
    for number in range(2000):
        Image.frombytes("RGB", (64, 64), os.urandom(64 * 64 * 3)).save(folder / f"{number}.jpg")


def memory(bench):
    job = supervised.start(bench.jobs, *supervised.UNPATCHED, bench.jobs.script(BUSY), bench.mount("s3").path)
    job.expect("done", timeout=900)
    peak = Path(f"/proc/{supervised.supervisor_of(job)}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"\nThe supervisor's peak memory, after 256 MiB and 1,000 locked files: {int(peak) >> 10} MiB (target 64)")
    job.send()
    job.finish()

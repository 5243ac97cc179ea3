"""What `fsshim run --native` costs, against the same job with no fsshim at all."""

import json
import os
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import medians, show
from support import supervised

# The same filter, and a supervisor that answers "continue" and does nothing else.
FLOOR = """
    import fcntl, os, struct, sys, _thread
    from fsshim.native import caller, receiving, seccomp
    child, listener = seccomp.start_child(lambda: os.execvp(sys.argv[1], sys.argv[1:]), False, False)
    def answer(ioctl=fcntl.ioctl, nothing=bytes(80), go_ahead=struct.pack("qiI", 0, 0, caller.CONTINUE)):
        while True:
            try:
                ioctl(listener, caller.SEND, ioctl(listener, receiving.RECEIVE, nothing)[:8] + go_ahead)
            except FileNotFoundError:
                pass
    receiving.wake_on_callers_core(listener, True)
    _thread.start_new_thread(answer, ())
    os._exit(os.waitpid(child, 0)[1] != 0)
"""
TRAPPED_CALL = """
    import posix, sys, timeit
    print(min(timeit.repeat(lambda: posix.stat(sys.argv[1]), number=2000, repeat=5)) / 2000 * 1e6)
"""
IMPORT = """
    import os, time
    started = time.perf_counter()
    import torch
    print(time.perf_counter() - started)
    os._exit(0)
"""
OPENERS = """
    import os, sys, time
    started, count = time.perf_counter(), int(sys.argv[1])
    for _ in range(count):
        if not os.fork():
            for _ in range(16000 // count):
                open(__file__, "rb").close()
            os._exit(0)
    for _ in range(count):
        os.wait()
    print((time.perf_counter() - started) / 16000 * 1e6)
"""
# Python's handlers lack SA_RESTART, and libc's own call is not repeated.
INTERRUPTED = """
    import ctypes, os, signal
    arrived, failed, rename = [], 0, ctypes.CDLL(None).rename
    open(name := os.path.abspath("file").encode(), "w").close()
    signal.signal(signal.SIGALRM, lambda *_: arrived.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    for _ in range(20000):
        failed += rename(name, name) != 0
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(f"{failed} of 20,000 renames, during {len(arrived)} signals")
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
    import gc, glob, json, os, sys, time
    import numpy as np, torch
    from PIL import Image
    class Pictures(torch.utils.data.Dataset):
        names = sorted(glob.glob(sys.argv[1] + "/*"))
        def __len__(self):
            return len(self.names)
        def __getitem__(self, index):
            with open(self.names[index], "rb") as file:
                if kind == "raw":
                    return torch.frombuffer(bytearray(file.read())[:1024], dtype=torch.uint8)
                return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1).float() / 255
    loader = torch.utils.data.DataLoader(Pictures(), batch_size=64, num_workers=2)
    def epoch():
        gc.collect()  # or a full collection that happens to be due runs in every worker, and doubles a short epoch
        started = time.perf_counter()
        sum(map(len, loader))
        return time.perf_counter() - started
    figures = {}
    for kind in ("decoded", "raw"):
        figures[kind] = min(epoch() for _ in range(4))
    print(json.dumps(figures))
    os._exit(0)
"""
BUSY = """
    import fcntl, os, sys
    for number in range(100):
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
    (hdfs.backing / "large").write_bytes(os.urandom(256 << 20))
    make_pictures(bench.folder / "pictures")
    python, native = sys.executable, supervised.SUPERVISE
    ways = {
        "plain": [],
        "floor": [bench.jobs.script(FLOOR), python],
        "fsshim": [*native, python],
        "fsshim, as for native code": [*native, "env", "FSSHIM=0", python],
    }
    some = {name: ways[name] for name in ("plain", "floor", "fsshim")}
    two = {name: ways[name] for name in ("plain", "fsshim")}

    def run(way, code, *args, **options):
        done = bench.jobs.python(*way, bench.jobs.script(code), *args, shim=False, timeout=600, **options)
        return done.stdout.splitlines()[-1]

    def compare(ways, code, *args, rounds=3, **options):
        runs = {name: lambda way=way: float(run(way, code, *args, **options)) for name, way in ways.items()}
        return medians(runs, rounds)

    def whole_command(way):
        started = time.perf_counter()
        bench.jobs.python(*way, "-c", "pass", shim=False)
        return time.perf_counter() - started

    for place, path in (("a local disk", __file__), ("the HDFS profile", hdfs.path / "large")):
        show(f"One trapped stat on {place}", compare(some, TRAPPED_CALL, path, rounds=1), "plain", "us")
    starts = medians({name: lambda way=way: whole_command(way) for name, way in some.items()}, rounds=15)
    show("A command that does nothing: its own start, and three more", starts, "plain", target=4)
    show("import torch", compare(some, IMPORT, rounds=9), "plain", target=1.15)
    for count in (1, 8):
        show(f"One open on a local disk, with {count} at it", compare(ways, OPENERS, count, rounds=5), "plain", "us")
    show("Reading 256 MiB from HDFS", compare(two, READ, hdfs.path / "large"), "plain", target=1.02)

    epochs = {name: [] for name in some}
    for name in [*some, *reversed(some)] * 3:
        epochs[name].append(json.loads(run(ways[name], EPOCH, bench.folder / "pictures")))
    for kind, what, target in (("decoded", "decoding", 1.15), ("raw", "only reading", 1.4)):
        figures = {name: median(each[kind] for each in taken) for name, taken in epochs.items()}
        show(f"A DataLoader epoch, {what} 2,000 JPEGs of 64 x 64 on a local disk", figures, "plain", target=target)

    figures = compare(two, IMPORT, rounds=9, env={"FSSHIM_SKIP_MOUNTS": "/"})
    show("import torch where no mount lacks anything", figures, "plain", target=1.02)
    print("\nEINTR in native code that does nothing but rename:", run(ways["fsshim, as for native code"], INTERRUPTED))
    memory(bench)


def make_pictures(folder):
    from PIL import Image

    folder.mkdir()
    for number in range(2000):
        Image.frombytes("RGB", (64, 64), os.urandom(64 * 64 * 3)).save(folder / f"{number}.jpg")


def memory(bench):
    job = supervised.start(bench.jobs, *supervised.UNPATCHED, bench.jobs.script(BUSY), bench.mount("s3").path)
    job.expect("done", timeout=900)
    peak = Path(f"/proc/{supervised.supervisor_of(job)}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"\nThe supervisor's peak memory, after 256 MiB and 100 locked files: {int(peak) >> 10} MiB (target 64)")
    job.send()
    job.finish()

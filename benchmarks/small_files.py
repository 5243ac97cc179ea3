"""Many small files on a healthy mount: a DataLoader's epoch, an import, and ten times the files or open copies."""

import functools
import sysconfig

from benchmarks.harness import medians, show

EPOCH = """
    import gc, os, sys, time
    import numpy as np
    import torch

    class Files(torch.utils.data.Dataset):
        paths = [entry.path for folder in os.scandir(sys.argv[1]) for entry in os.scandir(folder)]

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            return torch.from_numpy(np.load(self.paths[index]))

    gc.collect()  # or a full collection that happens to be due runs in every worker
    started = time.perf_counter()
    for batch in torch.utils.data.DataLoader(Files(), batch_size=32, shuffle=True, num_workers=2):
        pass
    print(time.perf_counter() - started)
"""
FILL = """
    import os, sys
    import numpy as np
    for number in range(5000):
        os.makedirs(f"{sys.argv[1]}/{number % 10}", exist_ok=True)
        np.save(f"{sys.argv[1]}/{number % 10}/{number}", np.zeros((3, 32, 32), "u1"))
    print(0)
"""
IMPORT = """
    import sys, time
    sys.path.insert(0, sys.argv[1])
    started = time.perf_counter()
    import torch
    assert torch.__file__.startswith(sys.argv[1])
    print(time.perf_counter() - started)
"""
MANY = """
    import os, resource, sys, tempfile, time
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
    open("first", sys.argv[3]).close()
    for number in range(int(sys.argv[2])) if sys.argv[3] == "a" else ():  # a new log would need no copy
        with open(str(number), "w") as file:
            file.write("old")
    started = time.process_time()
    files = [open(str(number), sys.argv[3]) for number in range(int(sys.argv[2]))]
    for file in files:
        file.write("row")
        file.close()
    print((time.process_time() - started) * 1000)
"""
CACHES = {"entry_timeout": 60, "attr_timeout": 60, "negative_timeout": 5}


def main(bench):
    data = bench.mount("healthy", **CACHES)
    bench.figure(FILL, data.backing, shim=False)
    show("An epoch over 5,000 small files", off_and_on(bench, EPOCH, data.path), "plain", target=1.05)
    packages = bench.mount("healthy", backing=sysconfig.get_path("purelib"), read_only=True, **CACHES)
    show("import torch from a mount", off_and_on(bench, IMPORT, packages.path), "plain", target=1.05)
    s3 = bench.mount("s3")
    for mode, what in (("w", "files written straight through"), ("a", "open copies")):
        sizes = {str(count): functools.partial(bench.figure, MANY, s3.path, count, mode) for count in (30, 300)}
        show(f"The job's own processor time for 30 and 300 {what}", medians(sizes, rounds=3), "30", "ms")


def off_and_on(bench, code, *args):
    runs = {name: functools.partial(bench.figure, code, *args, shim=name == "fsshim") for name in ("plain", "fsshim")}
    return medians(runs, rounds=5)

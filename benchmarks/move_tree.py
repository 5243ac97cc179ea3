"""Moving 1,000 small files on a mount that has no rename and answers each request after 10 ms."""

import os
import shutil

from benchmarks.harness import show

MOVE = """
    import os, shutil, sys, time
    os.chdir(sys.argv[1])
    started = time.perf_counter()
    if os.environ.get("FSSHIM"):
        os.rename("from", "to")
    else:
        shutil.copytree("from", "to")
        shutil.rmtree("from")
    print(time.perf_counter() - started)
"""


def main(bench):
    # With the kernel's caches on, as on a real mount. Without them, lookups would be most of both figures.
    m = bench.mount("azureml", latency=0.01, entry_timeout=1, attr_timeout=1)

    def measure(shim):
        folder = m.backing / os.urandom(4).hex()
        for number in range(1000):
            path = folder / "from" / f"shard{number // 100}" / f"file{number}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.urandom(2000))
        seconds = bench.figure(MOVE, m.path / folder.name, shim=shim)
        assert os.listdir(folder) == ["to"] and len(list(folder.rglob("file*"))) == 1000
        shutil.rmtree(folder)
        return seconds

    # Once each: the figures are minutes of waiting, with little noise.
    show(__doc__, {"fsshim": measure(True), "copytree and rmtree": measure(False)}, "copytree and rmtree", target=0.25)

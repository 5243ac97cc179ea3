"""Saving a large HDF5 file to a mount that takes only sequential writes: time, and extra memory."""

import functools

from benchmarks.harness import medians, show

MIB = 1 << 20
BY_HAND, FLOOR = "save locally, shutil.copyfile", "streaming the bytes"

SAVE = """
    import json, os, resource, shutil, sys, tempfile, time
    import h5py, numpy

    way, target, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
    block = numpy.random.default_rng(0).integers(0, 256, 8 << 20, "u1")

    def save(path, size):
        with h5py.File(path, "w") as file:
            for number in range(size // block.size):
                file[f"layer{number}"] = block

    def by_hand(path, size):
        with tempfile.TemporaryDirectory(dir=os.environ["FSSHIM_SCRATCH"]) as folder:
            save(f"{folder}/local.h5", size)
            shutil.copyfile(f"{folder}/local.h5", path)

    def stream(path, size):
        with open(path, "wb", buffering=0) as file:
            for start in range(0, size, 1 << 20):
                file.write(block[start % block.size :][: 1 << 20])

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    write, memory = dict(save=save, by_hand=by_hand, stream=stream)[way], peak()
    if "warm" in sys.argv:
        write(target + ".warm", 0)  # imports and the probe are paid once, whatever the size
    started = time.perf_counter()
    write(target, size)
    print(json.dumps({"seconds": time.perf_counter() - started, "memory": peak() - memory}))
"""


def save(bench, mount, way, size, when="warm"):
    figure = bench.figure(SAVE, way, mount.path / "file.h5", size, when, shim=way == "save")
    assert (mount.backing / "file.h5").stat().st_size >= size
    for name in ("file.h5", "file.h5.warm"):
        (mount.path / name).unlink(missing_ok=True)
    return figure


def compare(bench, mount, title, size, rounds, when="warm"):
    ways = {"fsshim": "save", BY_HAND: "by_hand", FLOOR: "stream"}
    memory = dict.fromkeys(ways, 0.0)

    def seconds(name):
        figure = save(bench, mount, ways[name], size, when)
        memory[name] = max(memory[name], figure["memory"])
        return figure["seconds"]

    figures = medians({name: functools.partial(seconds, name) for name in ways}, rounds)
    show(f"{size // MIB} MiB to {title}", figures, BY_HAND, target=1)
    print(f"  fsshim takes {figures['fsshim'] / figures[FLOOR]:.2f}x the time of {FLOOR}")
    print("  peak extra memory: " + "; ".join(f"{name} {figure:.0f} MiB" for name, figure in memory.items()))


def main(bench):
    mounts = {"the HDFS profile": bench.mount("hdfs"), "rclone": bench.mount("rclone")}
    for title, mount in mounts.items():
        compare(bench, mount, f"{title}, as a process's first call", 256 * MIB, rounds=12, when="first")
        compare(bench, mount, title, 256 * MIB, rounds=12)
        compare(bench, mount, title, 2560 * MIB, rounds=1)
    memory = save(bench, mounts["the HDFS profile"], "save", 2048 * MIB)["memory"]
    show("Extra memory to publish 2 GiB", {"fsshim": memory, "allowed": 64}, "allowed", "MiB", target=1)

"""Saving a TensorFlow checkpoint of 512 MiB, to a mount without rename and to a healthy disk."""

import json

from benchmarks.harness import medians, show

# It stays up, so that the rounds can take turns without paying for the import.
WRITER = """
    import json, os, shutil, sys, time
    import tensorflow as tf

    tf.random.set_seed(0)
    checkpoint = tf.train.Checkpoint(layers=[tf.Variable(tf.random.uniform([8 << 20])) for _ in range(16)])
    for line in sys.stdin:
        folder, copy = json.loads(line)
        started = time.perf_counter()
        checkpoint.write(os.path.join(folder, "model"))
        if copy:
            shutil.copytree(folder, copy)
        seconds = time.perf_counter() - started
        for written in filter(None, [folder, copy]):
            shutil.rmtree(written)
        print("seconds", seconds)
"""


def main(bench):
    plain, shimmed = bench.jobs.start(WRITER, shim=False), bench.jobs.start(WRITER)
    local, mounted = str(bench.folder / "saved"), str(bench.mount("azureml").path / "saved")

    def seconds(writer, folder, copy=None):
        writer.send(json.dumps([folder, copy]))
        return float(writer.expect("seconds", timeout=600).split()[1])

    by_hand = "save locally, shutil.copytree"
    contestants = {"fsshim": lambda: seconds(shimmed, mounted), by_hand: lambda: seconds(plain, local, mounted)}
    show("512 MiB checkpoint, Azure ML profile", medians(contestants), by_hand, target=1.0)

    contestants = {"fsshim": lambda: seconds(shimmed, local), "plain TensorFlow": lambda: seconds(plain, local)}
    show("512 MiB checkpoint, healthy disk", medians(contestants, rounds=31), "plain TensorFlow", target=1.02)

"""Saving a TensorFlow checkpoint of 512 MiB, to a mount without rename and to a healthy disk."""

import json

from benchmarks.harness import medians, show

# It stays up, so that the rounds can take turns without paying for the import.
WRITER = """
    import json, os, shutil, sys, time
    import fsshim, tensorflow as tf

    tf.random.set_seed(0)
    checkpoint = tf.train.Checkpoint(layers=[tf.Variable(tf.random.uniform([8 << 20])) for _ in range(16)])
    for line in sys.stdin:
        folder, copy, is_on = json.loads(line)
        fsshim.install() if is_on else fsshim.uninstall()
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
    # One process for both, since two of them differ by more than the 2% that is to be measured.
    writer = bench.jobs.start(WRITER, shim=False)
    local, mounted = str(bench.folder / "saved"), str(bench.mount("azureml").path / "saved")

    def seconds(is_on, folder, copy=None):
        writer.send(json.dumps([folder, copy, is_on]))
        return float(writer.expect("seconds", timeout=600).split()[1])

    by_hand = "save locally, shutil.copytree"
    contestants = {"fsshim": lambda: seconds(True, mounted), by_hand: lambda: seconds(False, local, mounted)}
    show("512 MiB checkpoint, Azure ML profile", medians(contestants), by_hand, target=1.0)

    contestants = {"fsshim": lambda: seconds(True, local), "plain TensorFlow": lambda: seconds(False, local)}
    show("512 MiB checkpoint, healthy disk", medians(contestants, rounds=31), "plain TensorFlow", target=1.02)

"""Whole jobs of Keras, Lightning, torch and transformers, unchanged, on every kind of mount.

Imports take most of the time, so one job covers all the mounts. A second one, without fsshim, judges what is in
the backing folders and shows that the same code fails on the mounts.
"""

import json
import re

import pytest

pytestmark = pytest.mark.timeout(900)

PROFILES = "hdfs azureml nolocks-37 nfs4 s3 s3-nodelete databricks gcsfuse alluxio no-metadata rclone".split()
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

# Calls the job's functions on folders, and prints their errors.
DRIVER = """
import json, os, sys, traceback

errors = {}
for label, function, folder in json.loads(sys.argv[1]):
    try:
        os.makedirs(folder, exist_ok=True)
        globals()[function](folder)
    except BaseException:  # torch's CheckpointException is no Exception
        errors[label] = traceback.format_exc()
print("\\n" + json.dumps(errors))
if "FSSHIM" not in os.environ:
    os._exit(0)  # HDF5 crashes at exit after a write has failed
"""

KERAS = """
import keras, numpy as np

def build(seed):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])

def same(model, seed):
    np.testing.assert_array_equal(model.get_weights()[0], build(seed).get_weights()[0])

def archive(folder):
    for seed in (1, 2):
        build(seed).save(f"{folder}/model.keras")
    check_archive(folder)

def check_archive(folder):
    same(keras.saving.load_model(f"{folder}/model.keras"), 2)

def weights(folder):
    for seed in (1, 2):
        build(seed).save_weights(f"{folder}/model.weights.h5")
    check_weights(folder)

def check_weights(folder):
    model = build(3)
    model.load_weights(f"{folder}/model.weights.h5")
    same(model, 2)
"""

TORCH = """
import torch, torch.distributed.checkpoint as dcp, transformers

def state(seed):
    return {"w": torch.rand(64, 64, generator=torch.Generator().manual_seed(seed))}

def plain(folder):
    for seed in (1, 2):
        torch.save(state(seed), f"{folder}/state.pt")
    check_plain(folder)

def check_plain(folder):
    for mmap in (False, True):
        assert torch.equal(torch.load(f"{folder}/state.pt", mmap=mmap)["w"], state(2)["w"])

def distributed(folder):
    for seed in (1, 2):
        dcp.save(state(seed), checkpoint_id=folder)
    check_distributed(folder)

def check_distributed(folder):
    loaded = state(3)
    dcp.load(loaded, checkpoint_id=folder)
    assert torch.equal(loaded["w"], state(2)["w"])

def bert(seed):
    torch.manual_seed(seed)
    sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    return transformers.BertModel(transformers.BertConfig(**sizes))

def pretrained(folder):
    for seed in (1, 2):
        bert(seed).save_pretrained(folder)
    check_pretrained(folder)

def check_pretrained(folder):
    torch.testing.assert_close(transformers.BertModel.from_pretrained(folder).state_dict(), bert(2).state_dict())
"""

LIGHTNING = """
import csv, glob, lightning, torch
from lightning.pytorch import callbacks, loggers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        if self.current_epoch:  # a new column makes the CSV logger rewrite its file
            self.log("late", 1.0)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(folder, version, epochs, resume=None):
    csv_logger = loggers.CSVLogger(folder, "csv", version, flush_logs_every_n_steps=1)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        logger=[csv_logger, loggers.TensorBoardLogger(folder, "board", version)],
        callbacks=[callbacks.ModelCheckpoint(f"{folder}/checkpoints", save_last=True)],
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=resume)

def train(folder):
    fit(folder, 0, epochs=2)
    fit(folder, 1, epochs=3, resume=f"{folder}/checkpoints/last.ckpt")
    check_train(folder)

def check_train(folder):
    for version, steps in enumerate([[0, 1, 2, 3], [4, 5]]):
        with open(f"{folder}/csv/version_{version}/metrics.csv") as file:
            assert [int(row["step"]) for row in csv.DictReader(file)] == steps
        events = EventAccumulator(f"{folder}/board/version_{version}").Reload()
        assert [event.step for event in events.Scalars("loss")] == steps
    checkpoints = {os.path.basename(path): torch.load(path) for path in glob.glob(f"{folder}/checkpoints/*")}
    assert sorted(checkpoints) == ["epoch=2-step=6.ckpt", "last.ckpt"], sorted(checkpoints)
    assert [checkpoint["global_step"] for checkpoint in checkpoints.values()] == [6, 6]
"""

# TensorBoard writes through TensorFlow if it can import it, and otherwise through a stub of its own.
HIDE_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None\n"


def run(jobs, code, calls, shim):
    job = jobs.start(code + DRIVER, json.dumps(calls), shim=shim, env=OFFLINE)
    return json.loads(job.finish(timeout=420).stdout.splitlines()[-1])


def verify(jobs, mount, code, fails_natively, needs_delete=()):
    """`fails_natively` maps each function of the job to profiles on which it fails without fsshim.

    Those in `needs_delete` rename or delete files, and must say so where neither is possible.
    """
    mounts = {profile: mount(profile) for profile in PROFILES}
    cases = [(function, profile) for function in fails_natively for profile in PROFILES]
    impossible = {(function, "s3-nodelete") for function in needs_delete}

    errors = run(jobs, code, [(f"{f} {p}", f, f"{mounts[p].path}/{f}") for f, p in cases], shim=True)
    for function, profile in impossible:
        assert re.search("Operation not permitted|neither rename nor delete", errors.pop(f"{function} {profile}"))
    assert not errors, "\n".join(f"{label}: {error}" for label, error in errors.items())
    for profile in set(PROFILES) - {"s3-nodelete"}:
        assert not list(mounts[profile].backing.rglob(".fsshim*"))

    checks = [(f"{f} {p}", f"check_{f}", f"{mounts[p].backing}/{f}") for f, p in cases if (f, p) not in impossible]
    natives = [
        (f"native {f} {p}", f, f"{mounts[p].path}/native-{f}") for f in fails_natively for p in fails_natively[f]
    ]
    errors = run(jobs, code, checks + natives, shim=False)
    assert sorted(errors) == sorted(label for label, _, _ in natives), "\n".join(errors.values())


def test_keras_and_lightning_with_tensorflow(jobs, mount):
    failing = {"archive": ["hdfs", "s3", "alluxio"], "weights": ["hdfs", "nolocks-37"], "train": ["s3"]}
    verify(jobs, mount, KERAS + LIGHTNING, failing, needs_delete=["train"])


def test_torch_transformers_and_lightning_without_tensorflow(jobs, mount):
    failing = {
        "plain": [],
        "distributed": ["azureml", "s3"],
        "pretrained": ["hdfs", "azureml", "rclone"],
        "train": ["s3", "databricks"],
    }
    verify(jobs, mount, HIDE_TENSORFLOW + TORCH + LIGHTNING, failing, needs_delete=["distributed", "train"])

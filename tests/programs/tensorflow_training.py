"""Keras saves and resumes model.h5, and TensorFlow keeps checkpoints. See case_runner.py."""

import os

import case_runner
import numpy
import tensorflow as tf
from tensorflow import keras

INPUTS = numpy.ones((4, 3), "float32")


def keras_h5(here):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    for epoch in range(2):
        model.compile("sgd", "mse", run_eagerly=True)
        callbacks = [
            keras.callbacks.ModelCheckpoint(f"{here}/model.h5"),
            keras.callbacks.CSVLogger(f"{here}/log", append=True),
        ]
        model.fit(INPUTS, INPUTS[:, :2], initial_epoch=2 * epoch, epochs=2 * epoch + 2, callbacks=callbacks, verbose=0)
        numpy.save(f"{here}/expected.npy", model.get_weights()[0])
        model = keras.models.load_model(f"{here}/model.h5", compile=False)


def check_keras_h5(here):
    model = keras.models.load_model(f"{here}/model.h5", compile=False)
    numpy.testing.assert_array_equal(model.get_weights()[0], numpy.load(f"{here}/expected.npy"))
    with open(f"{here}/log") as log:
        assert [row.split(",")[0] for row in log] == ["epoch", "0", "1", "2", "3"]


def checkpoints(here):
    for _ in range(2):
        step = tf.Variable(0)
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=step), here, max_to_keep=2)
        manager.restore_or_initialize()
        for _ in range(2):
            manager.save(step.assign_add(1))


def check_checkpoints(here):
    files = [f"ckpt-{step}.{part}" for step in (3, 4) for part in ("data-00000-of-00001", "index")]
    assert sorted(os.listdir(here)) == ["checkpoint", *files], os.listdir(here)
    assert os.path.basename(tf.train.get_checkpoint_state(here).model_checkpoint_path) == "ckpt-4"
    assert tf.train.load_variable(f"{here}/ckpt-4", "step/.ATTRIBUTES/VARIABLE_VALUE") == 4


def saved_model(here):
    module = tf.Module()
    module.value = tf.Variable(0)
    for _ in range(2):
        module.value.assign_add(1)
        tf.saved_model.save(module, f"{here}/unfinished")
    tf.io.gfile.rename(f"{here}/unfinished", f"{here}/export")


def check_saved_model(here):
    assert os.listdir(here) == ["export"]
    assert tf.saved_model.load(f"{here}/export").value.numpy() == 2


if __name__ == "__main__":
    case_runner.main(globals())

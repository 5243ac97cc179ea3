"""Checkpoints and SavedModels on mounts that cannot rename, or cannot rename onto an existing name."""

import errno
import json

import pytest

from support.tensorflow_jobs import VERSIONS, results
from support.trees import contents, copies_in, files_in

SAVES = """
import pathlib
v1 = tf.compat.v1

def stored(prefix, name="v/.ATTRIBUTES/VARIABLE_VALUE"):
    return tf.train.load_variable(prefix, name).tolist()

def twice(save, prefix):
    variable = tf.Variable([0.0, 0.0])
    write = save(tf.train.Checkpoint(v=variable))
    found = []
    for value in (1.0, 2.0):
        variable.assign([value, -value])
        returned = write()
        found.append([tf.compat.as_str_any(getattr(returned, "numpy", lambda: returned)()), stored(prefix)])
    return json.loads(json.dumps(found).replace(here, "HERE"))

@case
def write():
    return twice(lambda checkpoint: lambda: checkpoint.write("new/folder/é ?#"), "new/folder/é ?#")

@case
def write_in_function():
    return twice(lambda checkpoint: tf.function(lambda: checkpoint.write(f"{here}/c")), "c")

@case
def prefix_is_a_tensor():
    if not IS_OLD:
        return twice(lambda c: lambda w=tf.function(lambda name: c.write(name)): w(tf.constant("c")), "c")

@case
def save():
    def anew(checkpoint):
        return lambda: tf.train.Checkpoint(v=checkpoint.v).save(f"{here}/c")

    return twice(anew, "c-1"), os.path.relpath(tf.train.latest_checkpoint(here))

@case
def asynchronous():
    def in_background(checkpoint):
        options = tf.train.CheckpointOptions(enable_async=True)
        return lambda: (checkpoint.write("c", options), checkpoint.sync())[0]

    return None if IS_OLD else twice(in_background, "c")

@case
def manager():
    variable = tf.Variable(0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=variable), "runs", max_to_keep=2)
    saved = [(variable.assign(step), manager.save())[1] for step in range(1, 4)]
    fresh = tf.Variable(0)
    tf.train.CheckpointManager(tf.train.Checkpoint(v=fresh), "runs", 2).restore_or_initialize()
    return saved, int(fresh), list(tf.train.get_checkpoint_state("runs").all_model_checkpoint_paths)

@case
def saved_model():
    module = tf.Module()
    module.v = tf.Variable(1.0)
    pathlib.Path("words.txt").write_text("a")
    module.words = tf.saved_model.Asset("words.txt")
    checkpoint = tf.train.Checkpoint(v=module.v)
    module.back_up = tf.function(lambda: checkpoint.write("backup")).get_concrete_function()
    for value in (2.0, 3.0):
        module.v.assign(value)
        tf.saved_model.save(module, "model")
    return float(tf.saved_model.load("model").v)

def with_saver(**options):
    with tf.Graph().as_default(), v1.Session() as session:
        variable = v1.get_variable("v", initializer=0)
        saver = v1.train.Saver(max_to_keep=2, **options)
        saved = []
        for value, step in [(1, 1), (2, 2), (3, 3), (4, 3)]:
            variable.load(value)
            saved.append(saver.save(session, "./c", global_step=step))
        variable.load(0)
        saver.restore(session, tf.train.latest_checkpoint("."))
        return saved, int(session.run(variable))

@case
def saver():
    return with_saver()

@case
def sharded_saver():
    return with_saver(sharded=True)

@case
def eager_saver():
    variable = tf.Variable(5)
    saver = v1.train.Saver({"v": variable})
    return [saver.save(None, "./c") for _ in range(2)], stored("./c", "v")

@case
def checkpoint_in_graph():
    with tf.Graph().as_default(), v1.Session() as session:
        variable = tf.Variable(0)
        checkpoint = tf.train.Checkpoint(v=variable)
        saved = [(variable.load(value), checkpoint.write("./c"))[1] for value in (1, 2)]
        variable.load(0)
        checkpoint.restore("./c").run_restore_ops()
        return saved, int(session.run(variable))
"""

KERAS = """
import numpy as np

if IS_OLD:
    flavours = {"keras2": tf.keras}
else:
    import keras, tf_keras
    flavours = {"tf_keras": tf_keras, "keras3": keras}
x = np.arange(8, dtype="float32").reshape(4, 2) / 8

def new_model(keras):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse", run_eagerly=True)
    return model

def train(keras, epochs, *callbacks):
    model = new_model(keras)
    history = model.fit(x, x[:, :1], epochs=epochs, callbacks=list(callbacks), shuffle=False, verbose=0)
    return model, history.epoch

def checkpoints(name, keras):
    whole, weights = ("m.keras", "w.weights.h5") if name == "keras3" else ("model", "weights")
    whole, weights = f"{name}-{whole}", f"{name}-{weights}"
    callback = keras.callbacks.ModelCheckpoint
    model, _ = train(keras, 2, callback(whole), callback(weights, save_weights_only=True))
    fresh = new_model(keras)
    fresh.load_weights(weights)
    return [np.array_equal(other(x), model(x)) for other in (fresh, keras.models.load_model(whole))]

def export(name, keras):
    for _ in range(2):
        model, _ = train(keras, 1)
        model.export(f"{name}-export")
    loaded = tf.saved_model.load(f"{name}-export")
    return bool(np.allclose(loaded.serve(x), model(x)))

def resume(name, keras):
    class Preempt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise InterruptedError

    backup = (keras.callbacks.experimental if IS_OLD else keras.callbacks).BackupAndRestore
    try:
        train(keras, 3, backup(f"{name}-backup"), Preempt())
    except InterruptedError:
        pass
    model, epochs = train(keras, 3, backup(f"{name}-backup"))
    return epochs, np.array_equal(model(x), train(keras, 3)[0](x))

@case
def keras_jobs():
    steps = [checkpoints, resume] if IS_OLD else [checkpoints, resume, export]
    return {name: {step.__name__: outcome(step, name, keras) for step in steps} for name, keras in flavours.items()}
"""

LOAD_WITHOUT_FSSHIM = """
@case
def saved_model():
    loaded = tf.saved_model.load("model")
    loaded.back_up()
    return tf.train.load_variable("backup", "v/.ATTRIBUTES/VARIABLE_VALUE").tolist()
"""


@pytest.mark.parametrize("python", VERSIONS)
def test_every_way_of_saving(jobs, mount, tmp_path, python):
    folders = {"disk": tmp_path, "azureml": mount("azureml").path, "hdfs": mount("hdfs").path}
    native, _ = results(jobs, SAVES, folders, python=python, shim=False)
    expected = native["disk"]
    assert expected["write_in_function"] == [["HERE/c", [1, -1]], ["HERE/c", [2, -2]]]
    assert not [result for result in expected.values() if isinstance(result, str)]
    ran = [name for name, result in expected.items() if result is not None and name != "asynchronous"]
    assert python == "old" or native["azureml"]["asynchronous"] == "NotFoundError"  # the save fails in the background
    assert {native["azureml"][name] for name in ran} == {"PermissionDeniedError"}
    assert {native["hdfs"][name] for name in ran} == {"UnknownError"}

    mounts = {profile: mount(profile) for profile in ["healthy", "azureml", "s3", "hdfs", "rclone"]}
    shimmed, said = results(jobs, SAVES, {name: each.path for name, each in mounts.items()}, python=python)
    assert shimmed == dict.fromkeys(mounts, expected)
    assert str(mounts["healthy"].path) not in said
    assert not copies_in(jobs.scratch)
    for each in mounts.values():
        files = files_in(each.backing)
        assert files.keys() == files_in(tmp_path).keys() and contents(each.path).keys() == contents(tmp_path).keys()
        for data in filter(None, files.values()):
            assert not [word for word in (b"fsshim", b"PyFunc", bytes(jobs.scratch)) if word in data]

    loaded, _ = results(jobs, LOAD_WITHOUT_FSSHIM, {"s3": mounts["s3"].backing}, python=python, shim=False)
    assert loaded == {"s3": {"saved_model": 3.0}}


@pytest.mark.parametrize("python", VERSIONS)
def test_keras_callbacks_and_export(jobs, mount, python):
    native, _ = results(jobs, KERAS, {"azureml": mount("azureml").path}, python=python, shim=False)
    if python == "old":
        assert set(native["azureml"]["keras_jobs"]["keras2"].values()) == {"PermissionDeniedError"}
    else:
        assert set(native["azureml"]["keras_jobs"]["tf_keras"].values()) == {"PermissionDeniedError"}
        assert native["azureml"]["keras_jobs"]["keras3"]["export"] == "PermissionDeniedError"

    mounts = {profile: mount(profile) for profile in ["azureml", "s3", "hdfs"]}
    shimmed, _ = results(jobs, KERAS, {name: each.path for name, each in mounts.items()}, python=python)
    passed = {"checkpoints": [True, True], "resume": [[2], True]}
    expected = (
        {"keras2": passed} if python == "old" else dict.fromkeys(["tf_keras", "keras3"], {**passed, "export": True})
    )
    assert shimmed == dict.fromkeys(mounts, {"keras_jobs": expected})
    for each in mounts.values():
        assert not [name for name in contents(each.backing) if "fsshim" in name or "temp" in name]


FULL = """
    import json, sys, tensorflow as tf

    variable = tf.Variable([1.0], shape=[None])
    checkpoint = tf.train.Checkpoint(v=variable)
    manager = tf.train.CheckpointManager(checkpoint, sys.argv[1], max_to_keep=1)
    manager.save(1)
    print("saved")
    for size, save in [(1 << 20, manager.save), (1 << 20, lambda: manager.save(1)), (2, lambda: manager.save(1))]:
        input()
        variable.assign(tf.zeros(size))
        try:
            save()
        except tf.errors.ResourceExhaustedError as error:
            checkpoint.restore(tf.train.latest_checkpoint(sys.argv[1]))
            print(json.dumps([error.message, variable.numpy().tolist()]))
"""


def test_a_full_scratch_disk_or_mount_is_a_clear_error_and_keeps_the_last_checkpoint(jobs, mount):
    azureml = mount("azureml")
    small_scratch = ["sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$FSSHIM_SCRATCH" && exec "$@"', "sh"]
    job = jobs.start(FULL, azureml.path, python="old", host="a", prefix=small_scratch)
    job.expect("saved")
    before = contents(azureml.backing)
    for _ in range(2):
        job.send()
        message, restored = json.loads(job.expect("["))
        assert "set FSSHIM_SCRATCH to a larger disk" in message and restored == [1.0]
    with azureml.fail(errno.ENOSPC, kinds="write", repeat=True):
        job.send()
        message, restored = json.loads(job.expect("["))
    assert "No space left on device" in message and "the files are in" in message and restored == [1.0]
    job.finish()
    assert contents(azureml.backing) == before


def test_installing_after_the_import_and_uninstalling(jobs, mount):
    azureml = mount("azureml")
    code = """
        import os, sys, fsshim, tensorflow as tf

        os.chdir(sys.argv[1])
        checkpoint = tf.train.Checkpoint(v=tf.Variable(7))
        fsshim.install()
        checkpoint.save("./c")
        print(fsshim.status()["patches"]["tensorflow"], tf.train.list_variables(".")[-1][0])
        fsshim.uninstall()
        for call in (lambda: checkpoint.save("./c"), lambda: tf.io.gfile.rename("./c-1.index", "./x")):
            try:
                call()
            except tf.errors.PermissionDeniedError:
                print("refused")
    """
    printed = jobs.run(code, azureml.path, python="old", shim=False).stdout
    assert printed.split() == ["applied", "v/.ATTRIBUTES/VARIABLE_VALUE", "refused", "refused"]
    assert {"checkpoint", "c-1.index", "c-1.data-00000-of-00001"} <= contents(azureml.backing).keys()

"""Checkpoints of variables on parameter servers, which have a disk of their own at one of the chief's paths."""

import errno
import os
import shutil

import pytest

from support import Unavailable
from support.tensorflow_jobs import VERSIONS, results
from support.trees import contents

CLUSTER = {"chief": ["localhost:2220"], "worker": ["localhost:2221"], "ps": ["localhost:2222", "localhost:2223"]}

SERVERS = f"""
import fcntl, os, socket, struct, subprocess, sys
import tensorflow as tf

fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", sys.argv[1]], check=True)
for folder in sys.argv[2:]:
    os.makedirs(folder)
servers = [tf.distribute.Server({CLUSTER}, *task) for task in [("worker", 0), ("ps", 0), ("ps", 1)]]
print("serving")
sys.stdin.read()
"""

CHIEF = f"""
import glob
from tensorflow.python.eager import context
v1 = tf.compat.v1
cluster = tf.train.ClusterSpec({CLUSTER})
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, "", "chief", 0, rpc_layer="grpc")
strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)

def on_servers(*values):
    module = tf.Module()
    with strategy.scope():
        module.variables_ = [tf.Variable(value) for value in values]
    assert all("/job:ps" in variable.device for variable in module.variables_)
    return module

def values_of(module):
    return [int(variable.numpy()) for variable in module.variables_]

def through_saver(target, devices, **options):
    with tf.Graph().as_default():
        variables = []
        for device in devices:
            with tf.device(device):
                variables.append(v1.get_variable(f"v{{len(variables)}}", initializer=0, use_resource=not variables))
        saver = v1.train.Saver(**options)
        with v1.Session(target) as session:
            session.graph.finalize()
            for first in (1, 5):
                for value, variable in enumerate(variables, first):
                    variable.load(value)
                path = saver.save(session, f"{{here}}/c")
            if not glob.glob(f"{{path}}.index"):
                return "returned a path with no checkpoint"
            for variable in variables:
                variable.load(0)
            saver.restore(session, path)
            return [int(value) for value in session.run(variables)]
"""

SAVES = """
@case
def saver():
    return through_saver("grpc://localhost:2222", ["/job:ps/task:0"] * 2)

@case
def sharded_saver():
    return through_saver("grpc://localhost:2220", ["/job:ps/task:0", "/job:ps/task:1"], sharded=True)

@case
def monitored_session():
    for _ in range(2):
        with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(cluster=cluster, worker_device="")):
            step = v1.train.get_or_create_global_step()
            parts = v1.get_variable("w", [2], tf.int32, tf.ones_initializer(), partitioner=v1.fixed_size_partitioner(2))
            train = [step.assign_add(1), *(part.assign_add([gain]) for part, gain in zip(parts, [10, 20]))]
            whole = tf.convert_to_tensor(parts)
            with v1.train.MonitoredTrainingSession("grpc://localhost:2220", checkpoint_dir=here) as session:
                session.run(train)
                found = session.run(whole).tolist()
            with v1.Session("grpc://localhost:2220") as session:
                session.run(v1.global_variables_initializer())  # or the servers would remember the values
    return found

@case
def checkpoint_in_graph():
    with tf.Graph().as_default(), v1.Session("grpc://localhost:2220") as session:
        with tf.device("/job:ps/task:1"):
            variable = tf.Variable(0, name="in_graph")
        checkpoint = tf.train.Checkpoint(v=variable)
        variable.load(7)
        path = checkpoint.write(f"{here}/c")
        variable.load(0)
        checkpoint.restore(path).run_restore_ops()
        return int(session.run(variable))

@case
def manager():
    tf.train.CheckpointManager(tf.train.Checkpoint(m=on_servers(1, 2)), here, 1).save()
    existing, later = on_servers(0, 0), tf.train.Checkpoint()
    tf.train.Checkpoint(m=existing).restore(tf.train.latest_checkpoint(here))
    later.restore(tf.train.latest_checkpoint(here))
    later.m = on_servers(0, 0)
    return values_of(existing), values_of(later.m)

@case
def made_after_restore():
    with strategy.scope():
        tf.train.Checkpoint(v=tf.Variable(3)).write(f"{here}/c")
        checkpoint = tf.train.Checkpoint()
        checkpoint.read(f"{here}/c")
        return int(checkpoint._add_variable_with_custom_getter(
            "v", shape=(), dtype=tf.int32, initializer=tf.zeros_initializer(), getter=v1.get_variable
        ).numpy())

@case
def in_function():
    checkpoint, fresh = tf.train.Checkpoint(m=on_servers(3, 4)), on_servers(0, 0)
    tf.function(lambda: checkpoint.write(f"{here}/c").op and None, autograph=False)()
    context.async_wait()
    tf.train.Checkpoint(m=fresh).read(f"{here}/c")
    return values_of(fresh)

@case
def saved_model():
    tf.saved_model.save(on_servers(5, 6), here)
    with strategy.scope():
        return values_of(tf.saved_model.load(here))
"""
RESTORED = {
    "saver": [5, 6],
    "sharded_saver": [5, 6],
    "monitored_session": [21, 41],
    "checkpoint_in_graph": 7,
    "manager": [[1, 2], [1, 2]],
    "made_after_restore": 3,
    "in_function": [3, 4],
    "saved_model": [5, 6],
}

CHOSEN_DEVICE = """
@case
def chosen_device():
    options = tf.train.CheckpointOptions(experimental_io_device="/job:ps/task:1")
    if "azureml" not in here:
        try:
            return os.path.basename(tf.train.Checkpoint(m=on_servers(1, 2)).write(f"{here}/c", options))
        except tf.errors.NotFoundError as error:
            return error.message.replace(here, "")
"""

WITHOUT_FSSHIM = """
cases[:] = [function for function in cases if function.__name__ in ("saver", "manager")]
"""


def start_servers(jobs, python, private):
    """Return the prefix that puts a job in their network. It has only loopback, since they listen on every address."""
    if not shutil.which("unshare") or not shutil.which("nsenter"):
        raise Unavailable("unshare and nsenter are not installed")
    as_root, join_user = ([], []) if os.geteuid() == 0 else (["-r"], ["-U", "--preserve-credentials"])
    folders = [private / run / case for run in ("native", "shimmed") for case in [*RESTORED, "chosen_device"]]
    servers = jobs.start(
        SERVERS, private, *folders, python=python, shim=False, prefix=["unshare", *as_root, "-m", "-n"]
    )
    servers.expect("serving")
    return ["nsenter", "-t", servers.pid, *join_user, "-n"]


@pytest.mark.parametrize("python", VERSIONS)
def test_variables_on_parameter_servers(jobs, mount, tmp_path, python):
    shared, azureml = mount("healthy"), mount("azureml", point=tmp_path / "azureml")
    private = tmp_path / "private"
    private.mkdir()
    options = {"python": python, "prefix": start_servers(jobs, python, private)}

    native, _ = results(jobs, CHIEF + SAVES + WITHOUT_FSSHIM, {"private": private / "native"}, shim=False, **options)
    assert native["private"]["saver"] == "returned a path with no checkpoint"
    assert native["private"]["manager"] == ("NotFoundError" if python == "old" else "InvalidArgumentError")

    folders = {"private": private / "shimmed", "shared": shared.path, "azureml": azureml.path}
    # On the shared folder the servers must go on writing their own shards.
    options["on_start"] = lambda chief: shared.fail(
        errno.EIO, kinds="create", path="saved_model/*/part-00001*", job=chief
    )
    shimmed, said = results(jobs, CHIEF + SAVES + CHOSEN_DEVICE, folders, **options)
    refusal = shimmed["private"].pop("chosen_device")
    assert "/job:ps/replica:0/task:1 wrote it" in refusal and "experimental_io_device" in refusal
    assert shimmed["private"] == RESTORED
    assert shimmed["shared"] == {**RESTORED, "chosen_device": "c"}
    assert shimmed["azureml"] == {**RESTORED, "chosen_device": None}
    assert "is not shared with" in said and str(shared.path) not in said
    for folder in (private / "shimmed", shared.backing, azureml.backing):
        files = contents(folder)
        assert not [name for name in files if "fsshim" in name or "_temp" in name]
        assert not [name for name, data in files.items() if b"fsshim" in (data or b"")]

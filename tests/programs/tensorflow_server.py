"""With `fork`, forking_server.py after importing TensorFlow, whose runtime only the children start.

Otherwise it speaks the same way and runs every statement itself, which is quicker when none gets killed.
"""

import os
import runpy
import sys

import tensorflow as tf

import fsshim.cli

SIZE = 300_000  # more than one write, so that a copy can stop half way
OP_ERROR = 99


def save(value, over_the_last=False):
    checkpoint = tf.train.Checkpoint(v=tf.Variable(tf.fill([SIZE], value)))
    try:
        if over_the_last:
            checkpoint.write(tf.train.latest_checkpoint("."))
        else:
            tf.train.CheckpointManager(checkpoint, ".", max_to_keep=1).save(value)
    except tf.errors.OpError:
        sys.exit(OP_ERROR)


def restore(folder="."):
    """Leave with the value in the latest checkpoint as the status."""
    variable = tf.Variable(tf.fill([SIZE], 0))
    tf.train.Checkpoint(v=variable).restore(tf.train.latest_checkpoint(folder)).expect_partial()
    (value,) = set(variable.numpy().tolist())
    sys.exit(value)


if sys.argv[1:] == ["fork"]:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "forking_server.py"), {"save": save})
else:
    for statement in sys.stdin:
        print("pid", os.getpid())
        sys.stdin.readline()
        try:
            exec(statement, {"os": os, "recover": fsshim.cli.main, "save": save, "restore": restore})
            print("status", 0)
        except SystemExit as leaving:
            print("status", leaving.code)

"""The writer under tf.train.Checkpoint, tf.saved_model.save and Keras, eagerly and inside tf.function."""

from __future__ import annotations

import copy
import os
from typing import Any

from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, ops, tensor_util

from ...base.patcher import Patcher
from . import functions, staging, tasks
from .conventions import newest, parameters, plain_path

_Saver = newest("checkpoint.functional_saver", "training.saving.functional_saver").MultiDeviceSaver
CheckpointOptions = newest("checkpoint.checkpoint_options", "training.saving.checkpoint_options").CheckpointOptions
# Where a saver keeps its shards, in newer and in older releases.
_SHARDS = ("_shardable_tensors_by_task", "_single_device_savers")


def apply(_: Any, patcher: Patcher) -> None:
    if parameters(_Saver.save) != ["file_prefix", "options"] or not set(_SHARDS) & {*_Saver.__init__.__code__.co_names}:
        raise TypeError("MultiDeviceSaver has changed")
    functions.patch_export(patcher)
    patcher.wrap(_Saver, "save", _save)


def _save(wrapped: Any, saver: Any, args: Any, kwargs: Any) -> Any:
    is_eager = context.executing_eagerly()
    if not is_eager and (not ops.inside_function() or functions.is_exporting()):
        return wrapped(*args, **kwargs)  # a session will run it, or a SavedModel will hold it
    tensor, options = _arguments(*args, **kwargs)
    value = tensor_util.constant_value(tensor) if tensor_util.is_tensor(tensor) else tensor
    prefix = None if value is None else os.fsdecode(value.item() if hasattr(value, "item") else value)
    if prefix is not None and not plain_path(prefix + staging.INDEX):
        return wrapped(*args, **kwargs)

    chosen = options and options.experimental_io_device
    devices = [chosen] if chosen else _devices(saver)
    others = tasks.others_among(devices if ops.executing_eagerly_outside_functions() else ())
    if chosen and others.names:
        staged = False  # its files are on another host
    elif prefix is None:
        staged = functions.any_mount_is_suspect()
    else:
        staged = staging.is_needed(prefix) if is_eager else bool(staging.lacks(prefix))
    if others.names and not chosen and (staged or prefix is None or not others.share_folder(prefix)):
        if prefix is not None and not staged:
            others.announce_detour(prefix)
        options, others = _with_io_device(options, tasks.home()), tasks.Tasks(())
    elif not staged and not others.names:
        return wrapped(*args, **kwargs)

    writer = tasks.others_among(devices[-1:]) if others.names else others
    if prefix is None or not is_eager:
        return functions.trace_save(lambda where: wrapped(where, options), tensor, staged, writer)
    with staging.destination(prefix, staged) as where:
        with ops.device(tasks.home()):
            tensor = constant_op.constant(where)
        result = wrapped(tensor, options)
        context.async_wait()
    if writer.names:
        writer.confirm_saved(prefix, is_shared=not chosen)
    return result


def _arguments(file_prefix: Any, options: Any = None) -> tuple[Any, Any]:
    return file_prefix, options


def _devices(saver: Any) -> list[Any]:
    """Where the shards are written. The last one also merges them."""
    if hasattr(saver, "_shardable_tensors_by_task"):
        return list(saver._shardable_tensors_by_task)
    return sorted(saver._single_device_savers)


def _with_io_device(options: Any, device: str) -> Any:
    options = copy.copy(options) or CheckpointOptions()
    options.experimental_io_device = device
    return options

"""Readers in C++, which see only the mount of the task that they run on."""

from __future__ import annotations

import functools
import os
from typing import Any

from tensorflow.python.data.ops import readers
from tensorflow.python.eager import context
from tensorflow.python.framework import ops, tensor_util
from tensorflow.python.lib.io import tf_record
from tensorflow.python.ops import control_flow_ops, gen_io_ops
from tensorflow.python.training import py_checkpoint_reader

from ...base.patcher import Patcher, rebind_copies
from ...copies import entries, takeover
from ...filesystem import mounts, versions
from ...publish import recovery
from . import tasks
from .conventions import errors_about, locate, plain_path
from .staging import INDEX


def apply(_: Any, patcher: Patcher) -> None:
    patcher.wrap(gen_io_ops, "restore_v2", _restore)
    patcher.wrap(tf_record._pywrap_record_io, "RecordIterator", _open_records)
    patcher.wrap(py_checkpoint_reader, "NewCheckpointReader", _open_checkpoint)
    patcher.wrap(gen_io_ops, "read_file", _read_by_name)
    patcher.wrap(readers, "_create_or_validate_filenames_dataset", _read_by_name)
    rebind_copies([patcher])


def _read_by_name(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Publish the rows that wait in a copy. A name that only the running graph knows is out of reach."""
    names = args[0] if args else kwargs.get("filename")
    names = names.numpy() if isinstance(names, ops.EagerTensor) else names
    for name in names if isinstance(names, (list, tuple)) else getattr(names, "flat", [names]):
        path = plain_path(name)
        target = path and mounts.locate_by_folder(path)
        if target and entries.indexed_folder(target):
            with errors_about(name):
                takeover.bring_mount_up_to_date(target)
    return wrapped(*args, **kwargs)


def _open_checkpoint(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    prefix = args[0] if args else kwargs.get("filepattern")
    target = isinstance(prefix, (str, bytes)) and locate(os.fsdecode(prefix) + INDEX, follow=False)
    if target:
        with errors_about(prefix):
            recovery.settle(target)
    return wrapped(*args, **kwargs)


def _open_records(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    target = locate(args[0])
    if target:
        with errors_about(args[0]):
            takeover.bring_mount_up_to_date(target)
    return wrapped(*args, **kwargs)


def _restore(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Hooked at the op, because a variable that is made after `restore()` is read by itself, on its own task."""
    if not ops.executing_eagerly_outside_functions() or not getattr(context.context(), "_server_def", None):
        return wrapped(*args, **kwargs)
    prefix = args[0] if args else kwargs.get("prefix")
    prefix = tensor_util.constant_value(prefix) if tensor_util.is_tensor(prefix) else prefix
    prefix = prefix.item() if hasattr(prefix, "item") else prefix
    index = isinstance(prefix, (str, bytes)) and plain_path(os.fsdecode(prefix) + INDEX)
    version = index and versions.version_of(index)
    if version:
        device = context.context().device_name if context.executing_eagerly() else control_flow_ops.no_op().device
        reader = tasks.others_among([device])
        if reader.names and not _is_seen(reader.names[0], os.fsdecode(prefix), version):
            reader.announce_detour(os.fsdecode(prefix))
            with ops.device(tasks.home()):
                return wrapped(*args, **kwargs)
    return wrapped(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _is_seen(task: str, prefix: str, version: versions.Version) -> bool:
    return bool(tasks.Tasks([task]).share_checkpoint(prefix))

"""A save inside tf.function: Python runs before and after its ops, and is taken out again of a SavedModel."""

from __future__ import annotations

import os
from typing import Any, Callable

from tensorflow.python.framework import dtypes, meta_graph, ops
from tensorflow.python.ops import script_ops
from tensorflow.python.saved_model import save as saved_model_save

from ...base import settings, system
from ...base.patcher import Patcher
from ...filesystem import hidden, mounts
from ...sessions import base
from . import staging
from .conventions import plain_path
from .tasks import Tasks

_CACHE_SECONDS = 65.0

# Each of these py_functions stands where a prefix passes through.
_tokens: set[bytes] = set()
# The threads that are tracing functions for a SavedModel.
_exporters: list[int] = []


class _Save(base.Session):
    """An op that fails leaves its save listed, since nothing after it runs."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.staged = staging.StagedSave(prefix)
        self.begin()

    def finish(self) -> None:
        self.forget()
        self.staged.abandon()


def patch_export(patcher: Patcher) -> None:
    patcher.wrap(saved_model_save, "_build_meta_graph", _without_our_ops)


def is_exporting() -> bool:
    return system.thread_id() in _exporters


def any_mount_is_suspect() -> bool:
    """For a prefix that only the running function will know."""
    kinds = {mount.type for mount in mounts.table().values() if not mount.local} - mounts.CLUSTER_TYPES
    return bool(kinds - {"autofs", "rpc_pipefs"} or settings.current().assume or not mounts.table())


def trace_save(save: Callable[[Any], Any], prefix: Any, staged: bool, writer: Tasks) -> Any:
    """Return the op that ends `save(prefix)`. `writer` is the other task that merges the shards, if any does."""
    if not staged and not writer.names:
        return save(prefix)
    where = _through(_begin, prefix) if staged else prefix
    with ops.control_dependencies([save(where)]):
        return _through(_finish if staged else lambda name: _wait_for(name, writer), where).op


def _through(step: Callable[[str], str], prefix: Any) -> Any:
    with ops.device("/device:CPU:0"):
        result = script_ops.eager_py_func(
            lambda name: step(os.fsdecode(name.numpy())), [prefix], dtypes.string, name="prefix"
        )
    result.set_shape(())
    _tokens.add(result.op.get_attr("token"))
    return result


def _begin(prefix: str) -> str:
    if not plain_path(prefix + staging.INDEX) or not staging.is_needed(prefix):
        return prefix
    for save in base.listed(_Save):
        if save.target == prefix:
            save.finish()
    return _Save(prefix).staged.local


def _finish(local: str) -> str:
    for save in base.listed(_Save):
        if save.staged.local == local:
            save.forget()
            save.staged.publish()
    return local


def _wait_for(prefix: str, writer: Tasks) -> str:
    """A running function cannot ask the writer, so the index has only to exist."""
    if plain_path(prefix + staging.INDEX):
        folder, leaf = staging.split(prefix)
        if not system.wait_until(lambda: leaf + staging.INDEX in hidden.names_in(folder), _CACHE_SECONDS, 0.2):
            raise writer.missing(prefix)
    return prefix


def _without_our_ops(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A concrete function that was traced earlier is saved as it is."""
    _exporters.append(system.thread_id())
    try:
        built = wrapped(*args, **kwargs)
    finally:
        _exporters.remove(system.thread_id())
    nodes = (node for function in built[0].graph_def.library.function for node in function.node_def)
    ours = [node for node in nodes if node.op == "EagerPyFunc" and node.attr["token"].s in _tokens] if _tokens else []
    for node in ours:
        node.op, node.device = "Identity", ""
        node.ClearField("attr")
        node.attr["T"].type = dtypes.string.as_datatype_enum
    if ours:
        built[0].meta_info_def.stripped_op_list.CopyFrom(meta_graph.stripped_op_list_for_graph(built[0].graph_def))
    return built

"""Doing a graph's checkpoint I/O in this process, by fetching what it would save and feeding what it would read."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterable, Iterator

from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client.session import Session
from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops, gen_io_ops
from tensorflow.python.training import py_checkpoint_reader

V2_WRITERS = ("MergeV2Checkpoints", "SaveV2")
_WRITERS = (*V2_WRITERS, "Save", "SaveSlices")
# One message between tasks holds at most 2 GiB.
_BATCH_BYTES = 256 << 20


def writers_under(session: Any, fetch: Any) -> list[Any]:
    """The ops that write files when `fetch` is run, the last to run first."""
    ancestors = _ancestors(_operation(session, fetch), stop=lambda op: op.type in _WRITERS[1:])
    writers = [op for op in ancestors if op.type in _WRITERS]
    return sorted(writers, key=lambda op: (_WRITERS.index(op.type), op._id))


def neighbours(writer: Any) -> list[Any]:
    """An op with no device may be placed beside any of its inputs."""
    return [writer, *(tensor.op for tensor in writer.inputs[3:] if "/job:" not in writer.device)]


def can_save(writers: list[Any]) -> bool:
    return all(op.type in V2_WRITERS and _can_travel(op.inputs) for op in writers)


def save(session: Any, writers: list[Any], feed: dict[Any, Any], prefix: str) -> None:
    shards = [op for op in writers if op.type == "SaveV2"]
    is_sharded = len(shards) < len(writers)
    parts = [f"{prefix}_temp/part-{number}" for number in range(len(shards))] if is_sharded else [prefix]
    for shard, part in zip(shards, parts):
        batches = _batches(shard.inputs[1:], _bytes_in)
        names, slices, *values = (value for batch in batches for value in session.run(batch, feed))
        with _local_session() as local:
            inputs = [array_ops.placeholder(tensor.dtype.base_dtype) for tensor in shard.inputs[3:]]
            local.run(gen_io_ops.save_v2(part, names, slices, inputs), dict(zip(inputs, values)))
    if is_sharded:
        with _local_session() as local:
            local.run(gen_io_ops.merge_v2_checkpoints(parts, prefix, delete_old_dirs=True))


def assignments_under(session: Any, fetches: Any) -> dict[Any, list[Any]]:
    """The ops that a restore groups together, each with the tensors that it takes from the checkpoint."""
    tops = [_operation(session, fetch) for fetch in (fetches if isinstance(fetches, (list, tuple)) else [fetches])]
    grouped = (op for top in tops for op in _ancestors(top, stop=lambda op: op.type != "NoOp"))
    return {op: _restored_inputs(op) for op in grouped if op.type != "NoOp"}


def can_restore(needs: dict[Any, list[Any]]) -> bool:
    return all(map(_can_travel, needs.values()))


def restore(session: Any, needs: dict[Any, list[Any]], feed: dict[Any, Any], prefix: str) -> None:
    readers = {tensor.op for tensors in needs.values() for tensor in tensors}
    keys = dict(zip(readers, session.run([list(reader.inputs[1:]) for reader in readers], feed)))

    def read(tensors: list[Any]) -> list[Any]:
        names, slices = ([keys[tensor.op][part][tensor.value_index] for tensor in tensors] for part in (0, 1))
        with _local_session() as local:
            return local.run(gen_io_ops.restore_v2(prefix, names, slices, [tensor.dtype for tensor in tensors]))

    # The graph does not know the shapes of what it reads, so the checkpoint is asked.
    shapes = py_checkpoint_reader.NewCheckpointReader(prefix).get_variable_to_shape_map()

    def bytes_for(op: Any) -> int:
        names = [keys[tensor.op][0][tensor.value_index].decode() for tensor in needs[op]]
        return sum(math.prod(shapes.get(name, ())) * tensor.dtype.size for name, tensor in zip(names, needs[op]))

    for batch in _batches(needs, bytes_for):
        tensors = list({tensor.name: tensor for op in batch for tensor in needs[op]}.values())
        session.run(batch, {**feed, **dict(zip((tensor.name for tensor in tensors), tensors and read(tensors)))})


def _restored_inputs(assignment: Any) -> list[Any]:
    ancestors = _ancestors(assignment, stop=lambda op: op.type == "RestoreV2")
    return [tensor for op in ancestors for tensor in op.inputs if tensor.op.type == "RestoreV2"]


def _can_travel(tensors: Iterable[Any]) -> bool:
    return all(tensor.dtype.base_dtype.name not in ("variant", "resource") for tensor in tensors)


def _bytes_in(tensor: Any) -> int:
    count = tensor.shape.num_elements()
    return _BATCH_BYTES if count is None else count * tensor.dtype.size


def _batches(items: Iterable[Any], size_of: Callable[[Any], int]) -> Iterator[list[Any]]:
    batch: list[Any] = []
    total = 0
    for item in items:
        if batch and total + size_of(item) > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    yield batch


def _operation(session: Any, fetch: Any) -> Any:
    element = session.graph.as_graph_element(fetch)
    return getattr(element, "op", element)


def _ancestors(top: Any, stop: Callable[[Any], bool]) -> list[Any]:
    """`top` and the ops that it waits for, up to and including those that `stop` picks."""
    found, seen = [top], {top}
    for op in found:
        for parent in () if stop(op) else (*(tensor.op for tensor in op.inputs), *op.control_inputs):
            if parent not in seen:
                seen.add(parent)
                found.append(parent)
    return found


@contextlib.contextmanager
def _local_session() -> Iterator[Any]:
    with ops.Graph().as_default(), Session(config=config_pb2.ConfigProto(device_count={"GPU": 0})) as local:
        yield local

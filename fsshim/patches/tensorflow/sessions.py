"""The v1 Saver, and tf.train.Checkpoint in graph mode. They feed the prefix, so the graph stays as it was built."""

from __future__ import annotations

import os
from typing import Any, Callable

from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.training.saver import Saver

from ...base.patcher import Patcher
from ...base.wrapping import ObjectProxy
from ...filesystem import hidden, versions
from . import relay, staging
from .conventions import newest, parameters, plain_path
from .tasks import Tasks, task_of


def apply(_: Any, patcher: Patcher) -> None:
    checkpoint = newest("checkpoint.checkpoint", "training.tracking.util")
    for owner, method, name, action, default in (
        (Saver, "save", "sess", _save, None),
        (Saver, "restore", "sess", _restore, None),
        (checkpoint.TrackableSaver, "save", "session", _save, checkpoint.get_session),
        (checkpoint.CheckpointLoadStatus, "run_restore_ops", "session", _restore, checkpoint.get_session),
    ):
        position = parameters(getattr(owner, method)).index(name)
        patcher.wrap(owner, method, _replacing_session(position, name, action, default))
    patcher.wrap(Saver, "_build_eager", _save_eagerly)


class _Session(ObjectProxy):  # type: ignore[misc]
    """Of the runs that a save or a restore makes, only the one that does the I/O has a feed, the prefix first."""

    def __init__(self, session: Any, action: Callable[..., Any]) -> None:
        super().__init__(session)
        self._self_action = action

    def run(self, fetches: Any, feed_dict: Any = None, **options: Any) -> Any:
        prefix = next(iter((feed_dict or {}).values()), None)
        if isinstance(prefix, (str, bytes)) and plain_path(os.fsdecode(prefix) + staging.INDEX):
            return self._self_action(self.__wrapped__, fetches, feed_dict, os.fsdecode(prefix))
        return self.__wrapped__.run(fetches, feed_dict, **options)


def _replacing_session(position: int, name: str, action: Callable[..., Any], default: Any) -> Any:
    def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if context.executing_eagerly() or ops.inside_function():
            return wrapped(*args, **kwargs)
        session = args[position] if len(args) > position else kwargs.get(name)
        if session is None and default:
            session = default()
        if not hasattr(session, "sess_str"):
            return wrapped(*args, **kwargs)
        if len(args) > position:
            return wrapped(*args[:position], _Session(session, action), *args[position + 1 :], **kwargs)
        return wrapped(*args, **{**kwargs, name: _Session(session, action)})

    return wrapper


def _save(session: Any, fetch: Any, feed: dict[Any, Any], prefix: str) -> Any:
    staged = staging.is_needed(prefix)
    writers = relay.writers_under(session, fetch) if session.sess_str else []
    tasks = Tasks({task_of(op.device) for writer in writers for op in relay.neighbours(writer)}, session)
    is_shared = bool(writers) and not staged and tasks.share_folder(prefix)
    with staging.destination(prefix, staged) as where:
        if writers and not is_shared and relay.can_save(writers):
            if not staged:
                tasks.announce_detour(prefix)
            relay.save(session, writers, feed, where)
            return os.fsencode(prefix)
        saved = session.run(fetch, {**feed, next(iter(feed)): where})
        if session.sess_str:
            _confirm(Tasks([task_of(writers[0].device) if writers else ""], session), where, writers, is_shared)
    return os.fsencode(prefix) + saved[len(os.fsencode(where)) :] if staged else saved


def _confirm(writer: Tasks, prefix: str, writers: list[Any], is_shared: bool) -> None:
    if not writers or writers[0].type in relay.V2_WRITERS:
        writer.confirm_saved(prefix, is_shared)
    elif not is_shared:  # the V1 format has no index to compare
        folder, leaf = staging.split(prefix)
        if not any(name == leaf or name.startswith(f"{leaf}-00000-of-") for name in hidden.names_in(folder)):
            raise writer.missing(prefix)


def _restore(session: Any, fetches: Any, feed: dict[Any, Any], prefix: str) -> Any:
    if session.sess_str and versions.version_of(str(plain_path(prefix + staging.INDEX))):
        needs = relay.assignments_under(session, fetches)
        readers = {tensor.op for tensors in needs.values() for tensor in tensors}
        tasks = Tasks({task_of(op.device) for op in (*needs, *readers)}, session)
        if readers and relay.can_restore(needs) and not tasks.share_checkpoint(prefix):
            tasks.announce_detour(prefix)
            return relay.restore(session, needs, feed, prefix)
    return session.run(fetches, feed)


def _save_eagerly(wrapped: Any, saver: Any, args: Any, kwargs: Any) -> None:
    prefix = os.fsdecode(args[0])
    if not kwargs.get("build_save") or not staging.is_needed(prefix):
        return wrapped(*args, **kwargs)
    with staging.destination(prefix, staged=True) as where:
        wrapped(where, *args[1:], **kwargs)
    # Without a graph, these hold the values of the tensors and not their names.
    saver.saver_def.filename_tensor_name = prefix
    saver.saver_def.save_tensor_name = prefix + saver.saver_def.save_tensor_name[len(where) :]

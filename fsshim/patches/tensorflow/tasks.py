"""Asking the other tasks of a cluster what they see of a folder."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from typing import Any, Callable, Iterable

from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client.session import Session
from tensorflow.python.eager import context
from tensorflow.python.framework import device as devices
from tensorflow.python.framework import errors_impl, ops
from tensorflow.python.ops import gen_io_ops

from ...base import report, system
from ...base.errors import is_failed_call
from ...filesystem import hidden, host, mounts
from ...publish import records
from .conventions import error
from .staging import INDEX, split

# Longer than NFS keeps a folder's entries by default.
_SHARED_WAIT_SECONDS = 65.0
_UNSHARED_WAIT_SECONDS = 3.0
_ANSWER_SECONDS = 20


class Tasks:
    """Runs small ops on the named tasks: eagerly, or in the cluster that `session` talks to."""

    def __init__(self, names: Iterable[str], session: Any = None) -> None:
        self.names = sorted(set(names))
        self._session = session

    def __str__(self) -> str:
        return ", ".join(name or f"the task at {os.fsdecode(self._session.sess_str)}" for name in self.names)

    def share_folder(self, prefix: str) -> bool:
        """Whether they all see a file that this process makes beside `prefix`. A folder may merely share a name."""
        # An empty record means nothing to a reader, and if a kill leaves it, `fsshim recover` removes it.
        folder = split(prefix)[0]
        marker = os.path.join(folder, hidden.WORK_FOLDER, host.new_token() + records.SUFFIX)
        try:
            hidden.write(marker, lambda: system.close(system.open(marker, os.O_WRONLY | os.O_CREAT, 0o666)))
        except OSError as problem:
            if not is_failed_call(problem):
                raise
            return False  # then the save fails here, in TensorFlow's own words
        try:
            seen = self._ask(lambda: gen_io_ops.matching_files(_escape(marker)))
        finally:
            records.remove(os.path.abspath(marker))
        return seen is not None and all(len(names) for names in seen)

    def share_checkpoint(self, prefix: str) -> bool | None:
        """Whether they all see the checkpoint that this process sees. None if they did not answer.

        The index has a checksum of every tensor, so it tells another checkpoint of the same name apart.
        """
        folder, leaf = split(prefix)
        index = os.path.join(folder, leaf + INDEX)
        ours = {name for name in hidden.names_in(folder) if name == leaf + INDEX or name.startswith(f"{leaf}.data-")}
        if leaf + INDEX not in ours:
            return False
        patterns = [_escape(index), _escape(os.path.join(folder, leaf)) + ".data-*"]
        theirs = self._ask(lambda: gen_io_ops.matching_files(patterns))
        if theirs is None:
            return None
        if any({os.path.basename(os.fsdecode(name)) for name in names} != ours for names in theirs):
            return False
        indexes = self._ask(lambda: gen_io_ops.read_file(index))
        return None if indexes is None else set(indexes) == {mounts.read_file(index)}

    def confirm_saved(self, prefix: str, is_shared: bool = False) -> None:
        """Raise unless what these tasks have just written shows here, within the time that a cache may hide it."""
        for waited in system.attempts(longest_pause=5):
            if self.share_checkpoint(prefix) is not False:
                return
            is_shared = is_shared or self.share_folder(prefix)
            if waited > (_SHARED_WAIT_SECONDS if is_shared else _UNSHARED_WAIT_SECONDS):
                raise self.missing(prefix)

    def missing(self, prefix: str) -> Exception:
        remedy = "share the folder with that task, or save with experimental_io_device='/job:localhost'"
        return error(errno.ENOENT, f"{prefix}; fsshim: {self} wrote it, and this process cannot see it; {remedy}")

    def announce_detour(self, prefix: str) -> None:
        folder = os.path.realpath(split(prefix)[0])
        remark = f"holds {folder}, which is not shared with every task ({self}); checkpoints pass through this process"
        report.fallback(mounts.label(folder), "unshared folder", remark)

    def _ask(self, question: Callable[[], Any]) -> list[Any] | None:
        def on_each() -> list[Any]:
            answers = []
            for name in self.names:
                with ops.device(f"{name}/device:CPU:0"):
                    answers.append(question())
            return answers

        try:
            if self._session is None:
                with ops.init_scope():
                    return [answer.numpy() for answer in on_each()]
            # The job's own graph may be finalized, and it gets saved.
            with ops.Graph().as_default(), contextlib.closing(self._second_session()) as session:
                return session.run(on_each())
        except errors_impl.OpError as problem:
            report.debug(f"{self} did not answer: {problem.message}")
            return None

    def _second_session(self) -> Any:
        config = config_pb2.ConfigProto()
        config.MergeFrom(getattr(self._session, "_config", None) or config_pb2.ConfigProto())
        config.operation_timeout_in_ms = _ANSWER_SECONDS * 1000
        config.log_device_placement = False
        if any(self.names):  # or it would wait for workers that have finished and gone
            config.device_filters[:] = filter(None, self.names)
        return Session(self._session.sess_str, config=config)


def task_of(device: Any) -> str:
    """The task in a device's name or specification, or "" if it names none."""
    spec = devices.DeviceSpec.from_string(device if isinstance(device, str) else device.to_string())
    if spec.job in (None, "localhost"):
        return ""
    return f"/job:{spec.job}/replica:{spec.replica or 0}/task:{spec.task or 0}"


def others_among(devices: Iterable[Any]) -> Tasks:
    """The tasks of these eager devices, except for this process's own."""
    names = set(filter(None, map(task_of, devices)))
    return Tasks(names and names - {task_of(home())})


def home() -> str:
    return f"{context.context().host_address_space()}/device:CPU:0"


def _escape(path: str) -> str:
    return re.sub(r"([*?\[\\])", r"\\\1", path)

"""Getting the probe run without disturbing the job."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import posix
import select
import sys
from typing import TYPE_CHECKING

from .. import report
from ..errors import ignoring
from ..pathnames import dirname, join
from . import descriptors, kinds, mounts

if TYPE_CHECKING:
    from .prober import Answer

_PROBE_SECONDS = 25.0


def probe(path: str, names: list[str]) -> dict[str, Answer]:
    """Lock calls can hang past any signal, so they are only ever tried in another process."""
    mount = mounts.mount_of(path)
    on_locks = [name for name in names if name.startswith(("flock", "fcntl"))]
    can_start = bool(sys.executable) and not getattr(sys, "frozen", False)
    if can_start and (not _would_end_an_upload() or (on_locks and not kinds.kind_of(mount).any_close_ends_upload)):
        try:
            return _in_another_process(path, names)
        except (OSError, ValueError) as problem:
            if isinstance(problem, OSError) and problem.errno is None:
                raise  # the job's own, from a signal handler
            report.debug(f"the probe of {path} failed: {problem}")
            if isinstance(problem, TimeoutError):
                report.fallback(mount.point, "probe", "did not answer the probe in time; calls stay native")
                return dict.fromkeys(names, (None, "no answer in time"))
    from . import prober

    answers: dict[str, Answer] = dict.fromkeys(on_locks, (None, "no process could be started to try a lock"))
    others = [name for name in names if name not in on_locks]
    return {**answers, **prober.probe_folder(path, others, _on_threads)} if others else answers


def uploads_that_a_child_would_end() -> dict[str, list[int]]:
    """A child closes its copy of every descriptor, and rclone takes any close for the end of the file."""
    found: dict[str, list[int]] = {}
    for mount in list(mounts.table().values()):
        if not mount.local and kinds.kind_of(mount).any_close_ends_upload:
            found.update(descriptors.own_users(mount.point))
    return found


def _would_end_an_upload() -> bool:
    for writer in itertools.chain(*uploads_that_a_child_would_end().values()):
        with ignoring():
            if posix.lseek(writer, 0, os.SEEK_CUR):
                return True
    return False


def _on_threads(folder: str, names: set[str]) -> dict[str, Answer]:
    from . import prober

    try:
        return prober.run_on_threads(folder, {name for name in names if not name.startswith(("flock", "fcntl"))})
    finally:
        # The checks leave their files open, as they usually have a process to themselves.
        for found in (descriptors.own_users(folder, writers) for writers in (True, False)):
            for descriptor in itertools.chain(*found.values()):
                with ignoring():
                    posix.close(descriptor)


def _in_another_process(path: str, names: list[str]) -> dict[str, Answer]:
    program = join(dirname(os.path.abspath(__file__)), "prober.py")
    reading, writing = posix.pipe()
    try:
        try:
            start_python(["-S", program, path, *names], writing)
        finally:
            posix.close(writing)
        waiting = select.poll()
        waiting.register(reading, select.POLLIN)
        text = b""
        while not text.endswith(b"\n"):
            if not waiting.poll(_PROBE_SECONDS * 1000):
                raise TimeoutError(errno.ETIMEDOUT, "it took too long")
            chunk = posix.read(reading, 1 << 16)
            if not chunk:
                raise ChildProcessError(errno.ECHILD, "it gave no answer")
            text += chunk
        return {name: (works, remark) for name, (works, remark) in json.loads(text).items()}
    finally:
        posix.close(reading)


def start_python(arguments: list[str], output: int | None = None) -> None:
    """Start a program of fsshim's own, which must fork and let its first process exit at once."""
    actions: list[tuple[object, ...]] = [] if output is None else [(os.POSIX_SPAWN_DUP2, output, 1)]
    silent = (0, 1, 2) if output is None else (0, 2)
    actions += [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in silent]
    environment = {**os.environ, "PYTHONSAFEPATH": "", "PYTHONINSPECT": ""}
    child = posix.posix_spawn(sys.executable, [sys.executable, *arguments], environment, file_actions=actions)
    with contextlib.suppress(ChildProcessError):  # the job reaps every child itself
        posix.waitpid(child, 0)

"""Saving under a local prefix, because the ops that write a checkpoint rename its files."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Iterator

from ...base import report
from ...copies.trees import FolderTransaction
from ...filesystem import hidden, mounts, probe
from .conventions import errors_about, locate_nearest, plain_path

INDEX = ".index"


def lacks(prefix: str) -> list[str]:
    """The missing capabilities that some save to `prefix` would need."""
    target = locate_nearest(prefix + INDEX)
    return probe.missing(target, "rename", "replace", "overwrite") if target else []


def is_needed(prefix: str) -> bool:
    """Whether the next save would fail. Where only replacing is refused, a first one works."""
    missing = lacks(prefix)
    if not missing or "rename" in missing:
        return bool(missing)
    folder, leaf = split(prefix)
    return any(name == leaf or name.startswith((f"{leaf}.", f"{leaf}_temp")) for name in hidden.names_in(folder))


def split(prefix: str) -> tuple[str, str]:
    """The folder, and how the files' names begin. That may be with nothing, as in `weights/.index`."""
    folder, index = os.path.split(str(plain_path(prefix + INDEX)))
    return folder or ".", index[: -len(INDEX)]


class StagedSave:
    """Save to `local` inside `writing()`, and the files appear under `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        folder, leaf = split(prefix)
        with errors_about(prefix):  # a checkpoint is there once its index is
            self._folder = FolderTransaction(os.path.realpath(folder), order=lambda name: (name.endswith(INDEX), name))
        self.local = os.path.join(self._folder.local, leaf)
        remark = f"{report.lacking(lacks(prefix)[:1])}; checkpoints are written locally and then copied"
        report.fallback(mounts.label(self._folder.target), "checkpoint", remark)

    @contextlib.contextmanager
    def writing(self) -> Iterator[str]:
        from tensorflow.python.framework import errors_impl

        with errors_about(self.prefix), self._folder:
            try:
                yield self.local
            except errors_impl.ResourceExhaustedError as error:
                if self._folder.local not in error.message:  # out of memory
                    raise
                raise OSError(errno.ENOSPC, error.message) from error

    def publish(self) -> None:
        with errors_about(self.prefix):
            self._folder.commit()

    def abandon(self) -> None:
        self._folder.discard()


@contextlib.contextmanager
def destination(prefix: str, staged: bool) -> Iterator[str]:
    with StagedSave(prefix).writing() if staged else contextlib.nullcontext(prefix) as where:
        yield where

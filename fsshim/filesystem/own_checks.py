"""What fsshim asks only to choose its own way. No job fails for lack of one, so they are no capabilities."""

from __future__ import annotations

import os

from ..base import system
from .checks import holds_the_file, reopen
from .specimens import A, B, C, Unsupported, expect, make_folder, opened, store


def append_read_write(path: str) -> None:
    reopen(path, os.O_RDWR | os.O_APPEND, A + B + C)


def two_new_writers(path: str) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    with opened(path, flags) as first, opened(path, flags) as second:
        for file, data in (first, A), (second, B), (first, C):
            system.write(file, data)
    expect(path, A + B + C)


def merge_directory(path: str) -> None:
    """An empty folder is renamed onto a full one, whose files stay. rclone then lists it afresh."""
    store(make_folder(path) + "/file")
    system.rename(make_folder(path + "-2"), path)
    if not holds_the_file(path):
        raise Unsupported("loses the files in it")


CHECKS = {
    "merge-directory": merge_directory,
    "append-read-write": append_read_write,
    "two-new-writers": two_new_writers,
}

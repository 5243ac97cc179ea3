"""close(2), which publishes the copy that the descriptor wrote, and only then ends the locks that it stood for."""

from __future__ import annotations

import os
from typing import Callable

from ..copies import attaching, takeover, writeback, writing
from ..files import reservations, streams
from ..filesystem import descriptors, kinds, open_files
from ..filesystem.open_files import State


def is_followed(descriptor: int) -> bool:
    """Whether its close may have to come here."""
    file = open_files.table.get(descriptor)
    if file and (file.state is not State.PLAIN or file.close_hooks):
        return True
    return bool(writing.watches or reservations.own())


def close(descriptor: int, native: Callable[[], None]) -> None:
    reserved = _spare_duplicates(descriptor) if reservations.own() else None
    file = open_files.entry_for(descriptor)
    with file.lock:
        copy = attaching.copy_behind(descriptor)
        writes = copy is not None and bool(descriptors.flags_of(descriptor) & os.O_ACCMODE)
        if copy and writes:
            writing.closing(copy, descriptor)
        streams.drop(file)
        try:
            native()
        except BaseException:
            _run(file.close_hooks)
            raise
    try:
        if reserved:
            reservations.release(reserved)
        if copy and writes:
            writeback.closed(copy, may_defer=True)
    finally:
        _run(file.close_hooks)


def _spare_duplicates(descriptor: int) -> str | None:
    """On some mounts its close would end their upload. Return the reserved file whose last descriptor it is."""
    target = descriptors.file_used_by(descriptor)
    if not target or not reservations.is_own(target):
        return None
    if set(descriptors.own_on_file(target)) <= {descriptor}:
        return target
    if kinds.has(target, kinds.Quirk.OWN_CLOSE_ENDS_UPLOAD) and streams.written_size(descriptor):
        takeover.try_to_take_over(target)
    return None


def _run(hooks: set[Callable[[], None]]) -> None:
    if hooks:
        try:
            hooks.pop()()
        finally:
            _run(hooks)

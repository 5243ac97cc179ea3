"""Publishing a copy when its last writer goes.

A `close` of the number that the copy was given is trapped, and publishes before it returns. Every other end of a
descriptor (exit, exec, dup2, the close of a duplicate) is reported by inotify, and published by a thread.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import struct
import threading
from typing import Iterator

from ..base import runtime, system
from ..base.errors import attempt, ignoring
from ..copies import pins, writeback, writing
from ..copies.copy import Copy
from . import duplicates, processes, seccomp
from .caller import Call, Reopened

_IN_CLOSE_WRITE, _IN_IGNORED = 0x8, 0x8000
_EVENT = struct.Struct("iI8x")
# What comes after a close in a script usually relies on it, so it waits. But not for long, as it may be unrelated.
_ORDERING_SECONDS = 2.0
# The kernel sends the event just before it drops the pin.
_PIN_SECONDS = 0.002

_mutex = threading.Lock()
_events = seccomp.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
_watched: dict[int, Copy] = {}
# By folder: a descriptor of our own on each copy that is being written. It saves the data if scratch is cleaned.
_pinned: dict[str, int] = {}
# By folder: the copies that a trapped close is dealing with, and the latest thread that is publishing each.
_in_close: list[str] = []
# Those of the first whose close has ended an open, and not just a duplicate.
_released: set[str] = set()
_under_way: dict[str, tuple[threading.Thread, float]] = {}


def hand_over(call: Call, copy: Copy, descriptor: int, flags: int) -> int:
    """Give the caller a descriptor that writes a copy, and return its number there."""
    watch(copy, descriptor)
    number = call.install_among(descriptor, seccomp.WATCHED, flags)
    if number is None:
        return call.install(descriptor, None, flags)
    duplicates.keep(call.process, number, system.dup(descriptor))
    return number


def watch(copy: Copy, descriptor: int) -> None:
    local = f"/proc/self/fd/{descriptor}"
    with _mutex:
        if copy.folder not in _pinned:
            _pinned[copy.folder] = reader = system.open(local, os.O_RDONLY)
            pins.pin(reader, os.O_RDONLY)
        watch = seccomp.libc.inotify_add_watch(_events, local.encode(), _IN_CLOSE_WRITE)
        _watched[watch] = copy  # if there are no watches left, the keeper notices the close


@contextlib.contextmanager
def taking_away(call: Call, copy: Copy, number: int) -> Iterator[None]:
    """Close the caller's descriptor now, leaving it a harmless one to close. After the block, publish."""
    ours = duplicates.take(call.process, number)
    is_last_inherited = ours is None and call.can_write(number) and _is_only_holder(call, number)
    _in_close.append(copy.folder)
    try:
        # The kernel would let go of the file only once the caller runs again, so the last reference has to be ours.
        with Reopened(ours) if ours is not None else contextlib.nullcontext():
            with ignoring(errno.EBADF):  # it is above the caller's limit by now
                call.install(0, number)
        _collect()
    finally:
        _in_close.remove(copy.folder)
        ends_an_open = copy.folder in _released
        _released.discard(copy.folder)
    yield
    if is_last_inherited:  # we have no duplicate of a forked child's, so it still counts as a writer
        with remembering_failure(copy):
            writeback.sync(copy)
    closed(copy, ends_an_open=ends_an_open)


def _is_only_holder(call: Call, number: int) -> bool:
    link = processes.link(call.process, number)
    return all(
        process == call.process or processes.link(process, number) != link for process in processes.descendants()
    )


def closed(copy: Copy, may_defer: bool = True, ends_an_open: bool = False) -> None:
    """A writer has gone. While another may go on changing the file, publishing is worth only a share of the time."""
    with _mutex:
        is_updated = _has_writer(copy, pins.UPDATES)
        reader = None if _has_writer(copy) else _pinned.pop(copy.folder, None)
        if reader is not None:
            writing.closing(copy, reader)
            system.close(reader)
    if not is_updated or (ends_an_open and runtime.can_afford_publishing()):
        started = system.now()
        with remembering_failure(copy):
            writeback.closed(copy, may_defer)
        if is_updated:
            runtime.count_publishing(started)


def _has_writer(copy: Copy, ability: int = pins.APPENDS) -> bool:
    return copy.folder in _pinned and pins.has_user(f"/proc/self/fd/{_pinned[copy.folder]}", ability)


@contextlib.contextmanager
def remembering_failure(copy: Copy) -> Iterator[None]:
    """Many programs ignore what close and fsync return."""
    watch = writing.watches.get(copy.folder)
    try:
        yield
    except OSError as error:
        if watch:
            writing.fail(watch.target, error)
        raise


def catch_up(to_the_end: bool = False) -> None:
    """Wait for the copies that were closed unseen."""
    duplicates.drop_closed()
    _collect()
    for thread, began_at in list(_under_way.values()):
        thread.join(None if to_the_end else max(0.0, began_at + _ORDERING_SECONDS - system.now()))


def sync_all() -> None:
    catch_up(to_the_end=True)
    for watch in list(writing.watches.values()):
        with ignoring(), remembering_failure(watch.copy):
            writeback.sync(watch.copy)


def publish_everything() -> bool:
    """Return whether all that was written so far is on its mount."""
    catch_up(to_the_end=True)
    for watch in list(writing.watches.values()):
        attempt(closed, watch.copy, may_defer=False)
        if _is_written(watch.copy):  # by a descendant, which may die with the job
            with ignoring(), remembering_failure(watch.copy):
                writeback.sync(watch.copy)
    return writeback.publish_all() and not any(watch.copy.failure() for watch in list(writing.watches.values()))


def _collect() -> None:
    with _mutex:
        found = {}
        while data := attempt(system.read, _events, 1 << 16):
            for watch, mask in _EVENT.iter_unpack(data):
                copy = _watched.pop(watch, None) if mask & _IN_IGNORED else _watched.get(watch)
                if copy and mask & _IN_CLOSE_WRITE:
                    if copy.folder in _in_close:
                        _released.add(copy.folder)
                    else:
                        found[copy.folder] = copy
        for folder, copy in found.items():
            thread = threading.Thread(target=_publish, args=(copy, _under_way.get(folder)), daemon=True)
            thread.start()
            _under_way[folder] = thread, system.now()


def _publish(copy: Copy, earlier: tuple[threading.Thread, float] | None) -> None:
    try:
        if earlier:
            earlier[0].join()
        with ignoring():
            system.wait_until(lambda: not _is_written(copy), _PIN_SECONDS)
            closed(copy)
    finally:
        with _mutex:
            if _under_way[copy.folder][0] is threading.current_thread():
                del _under_way[copy.folder]


def _is_written(copy: Copy) -> bool:
    with _mutex:
        return _has_writer(copy)


def _watch_events() -> None:
    waiting = select.poll()
    waiting.register(_events, select.POLLIN)
    while waiting.poll():
        _collect()


if _events >= 0:
    threading.Thread(target=_watch_events, daemon=True).start()

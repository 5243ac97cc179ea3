"""Closing a stream whose last holder went unseen, by an exit, an exec or a dup2."""

from __future__ import annotations

import threading

from ..base import runtime
from . import streams
from .streams import Stream

_mutex = threading.Lock()
_closers: list[threading.Thread] = []


def watch() -> None:
    _timer.start()


def catch_up() -> None:
    """Without fsshim an exit or a dup2 waits for the mount to take the file, and what follows relies on that."""
    _close_ended()
    for thread in list(_closers):
        thread.join()


def close_all() -> bool:
    """The job is over. Return whether the mount took all that was streamed."""
    catch_up()
    succeeded = not streams.failures
    streams.failures.clear()
    return succeeded


def _close_ended() -> None:
    for stream in streams.every():
        if stream.has_ended() and not stream.is_lent:  # its mover may be waiting for the caller
            with _mutex:
                if not any(thread.name == str(id(stream)) for thread in _closers):
                    thread = threading.Thread(target=_close, args=(stream,), name=str(id(stream)), daemon=True)
                    thread.start()
                    _closers.append(thread)


def _close(stream: Stream) -> None:
    try:
        stream.close(stream.has_ended)
    except OSError as error:
        streams.fail(f"{stream.name} was not stored: {error.strerror}")
    finally:
        with _mutex:
            _closers.remove(threading.current_thread())


_timer = runtime.Timer(0.02, _close_ended, streams.are_any)

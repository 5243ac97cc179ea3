"""The moments that pending work hangs on: a close, a timer, a child process, the exit.

The patches of the standard library load this at interpreter start, so it knows nothing of the work itself.
"""

from __future__ import annotations

import _thread
import atexit
import os
import posix
import sys
import time

from .. import report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

EX_IOERR = 74

# Each returns False, or raises, if data did not reach its mount. The last one added runs first.
exit_hooks: list[Callable[[], bool | None]] = []
# Each publishes what was put off.
deferred_hooks: list[Callable[[], None]] = []
# Each publishes what is still open, since no exit hook will run.
exec_hooks: list[Callable[[], None]] = []
close_hooks: dict[int, set[Callable[[], None]]] = {}
children_started = 0
exiting = False
_tickers: list[Ticker] = []


class Ticker:
    """Calls `tick` on a thread for as long as `wanted()`. The thread is not one that `threading` lists or joins."""

    def __init__(self, seconds: float, tick: Callable[[], None], wanted: Callable[[], object]) -> None:
        self._seconds, self._tick, self._wanted = seconds, tick, wanted
        self._reset()
        _tickers.append(self)
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._running = _thread.allocate_lock()
        self.ticking = _thread.allocate_lock()

    def start(self) -> None:
        if not exiting and self._running.acquire(blocking=False):
            try:
                _thread.start_new_thread(self._run, ())
            except RuntimeError:  # the interpreter is shutting down; the exit hooks do the rest
                self._running.release()

    def _run(self) -> None:
        try:
            while self._wanted():
                time.sleep(self._seconds)
                try:
                    with self.ticking:
                        if exiting:
                            return
                        self._tick()
                except Exception as error:
                    report.debug(f"background work will be tried again after {error!r}")
        finally:
            self._running.release()
        if self._wanted():  # work arrived between the last look and the release
            self.start()


def when_closed(descriptor: int, hook: Callable[[], None]) -> None:
    """A close from C goes unseen and the number is reused, so `hook` must not mind a needless call."""
    close_hooks.setdefault(descriptor, set()).add(hook)


def run_close_hooks(hooks: set[Callable[[], None]]) -> None:
    if hooks:
        try:
            hooks.pop()()
        finally:
            run_close_hooks(hooks)


def publish_deferred() -> None:
    for hook in deferred_hooks:
        hook()


def before_exec() -> None:
    publish_deferred()
    for hook in exec_hooks:
        hook()


def before_child() -> None:
    global children_started
    children_started += 1
    publish_deferred()


def finish() -> bool:
    """Run the exit hooks, and return whether everything reached its mount."""
    global exiting
    exiting = True
    succeeded = True
    for hook in [*reversed(exit_hooks), _publish_for_dead_children]:
        try:
            succeeded = hook() is not False and succeeded
        except OSError as error:
            report.alarm(str(error))
            succeeded = False
    return succeeded


def _publish_for_dead_children() -> None:
    """A pool ends its workers with SIGTERM, which leaves their last appends in scratch."""
    if children_started:
        from ..filesystem import mounts

        try:
            suspects = [m for m in mounts.table().values() if not m.local and m.type not in mounts.CLUSTER_TYPES]
        except OSError:
            return
        if suspects or "fsshim.filesystem.scratch" in sys.modules:
            from .staging import leftovers

            leftovers.publish_appends()


def _at_exit() -> None:
    if not finish():
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError):
                pass
        posix._exit(EX_IOERR)  # an exit handler has no other way to set the status
    # Shutdown stops a thread where it stands. If it held a library's lock, such as h5py's, the process would hang.
    for ticker in _tickers:
        if ticker.ticking.acquire(timeout=10):
            ticker.ticking.release()


def _after_fork() -> None:
    global children_started, exiting
    children_started, exiting = 0, False


atexit.register(_at_exit)
os.register_at_fork(before=before_child, after_in_child=_after_fork)

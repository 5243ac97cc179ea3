"""Work on a library's open files that no caller waits for: on the timer, in a finalizer, at a fork or at exit."""

from __future__ import annotations

import errno
from typing import Any, Callable

from ..base import report, runtime, system
from ..base.errors import is_failed_call
from ..base.progress import Progress
from ..copies import writing


def run(mutex: Any, target: str, work: Callable[[], object], wait: bool = False) -> None:
    """Without `wait` it is skipped while another thread has `mutex`, whose holder may be waiting for this one."""
    if mutex.acquire(False) or (wait and await_mutex(mutex)):
        try:
            work()
        except OSError as error:
            if not is_failed_call(error):
                raise
            writing.fail(target, error)
        finally:
            mutex.release()
    elif wait and runtime.process.exiting:
        writing.fail(
            target, report.error(errno.EBUSY, "another thread was still writing it; see `fsshim recover`", target)
        )


def await_mutex(mutex: Any) -> bool:
    """Take it, unless its holder keeps it for long with no upload making headway."""
    started = system.now()
    for _ in system.attempts(longest_pause=0.001):
        if mutex.acquire(False):
            return True
        if system.now() - max(started, Progress.moved_at) > runtime.PATIENCE_SECONDS:
            break
    return False

"""The system as it is without fsshim: the unpatched calls, and the clock. All of fsshim's own I/O goes through here.

The names are taken when this module is imported, so a job that later mocks `os`, `posix` or `time` changes none.
"""

from __future__ import annotations

import _thread
import sys
import time
from posix import *  # noqa: F403 - `os` is what gets patched, and these are the functions behind it
from posix import _exit as _exit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fcntl import fcntl as fcntl
    from fcntl import flock as flock
    from fcntl import lockf as _lockf
    from mmap import mmap as mmap
    from typing import Any, Callable, Iterator, TypeVar

    Result = TypeVar("Result")
    lock_range = _lockf  # posix has a lockf of its own
else:

    def __getattr__(name: str) -> Any:
        """Most processes need neither fcntl nor mmap, so those are imported at their first use."""
        if name not in _LATE:
            raise AttributeError(f"this system has no {name}")
        module, _, attribute = _LATE[name].partition(".")
        globals()[name] = found = original(__import__(module), attribute)
        return found


FOREVER = float("inf")
_LATE = {"fcntl": "fcntl.fcntl", "flock": "fcntl.flock", "lock_range": "fcntl.lockf", "mmap": "mmap.mmap"}

# (module, name) -> what a patch found there
originals: dict[tuple[str, str], Any] = {}


def original(module: Any, name: str) -> Any:
    """What a module's attribute was before fsshim patched it."""
    return originals.get((module.__name__, name)) or getattr(module, name)


def import_the_rest() -> None:
    """For code that may next run at shutdown, when nothing can be imported."""
    for name in _LATE:
        getattr(sys.modules[__name__], name)


def _without_gevent(module: Any, name: str) -> Any:
    """gevent's versions switch greenlets, and the next one could block on a lock that this one holds."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module.__name__, name) if monkey else getattr(module, name)


thread_id: Callable[[], int] = _without_gevent(_thread, "get_ident")
new_lock: Callable[[], _thread.LockType] = _without_gevent(_thread, "allocate_lock")
new_rlock: Callable[[], _thread.RLock] = _without_gevent(_thread, "RLock")
_start_thread = _without_gevent(_thread, "start_new_thread")

# Not time.monotonic or time.time: freezegun searches every module for those, and stops them.
_bind: Any = type((lambda: None).__get__(0))  # types.MethodType, with no import
now: Callable[[], float] = _bind(time.clock_gettime, time.CLOCK_MONOTONIC)
wall_time: Callable[[], float] = _bind(time.clock_gettime, time.CLOCK_REALTIME)
wall_time_ns: Callable[[], int] = _bind(time.clock_gettime_ns, time.CLOCK_REALTIME)
sleep: Callable[[float], None] = _without_gevent(time, "sleep")


def start_thread(function: Callable[..., object], arguments: tuple[Any, ...]) -> int:
    if sys.is_finalizing():  # before Python 3.12 the thread would start, and never run
        raise RuntimeError("no thread can start at interpreter shutdown")
    return int(_start_thread(function, arguments))


def attempts(seconds: float = FOREVER, longest_pause: float = 0.05, jitter: bool = False) -> Iterator[float]:
    """Yield the time waited so far: at once, then after pauses that grow, and once more when `seconds` have passed.

    `jitter` is for rivals, who would otherwise collide again at every attempt.
    """
    started, waited = now(), 0.0
    while True:
        yield waited
        if waited >= seconds:
            return
        elapsed = now() - started
        pause = min(0.0005 + elapsed / 4, longest_pause, max(seconds - elapsed, 0))
        sleep(pause * (0.5 + urandom(1)[0] / 512) if jitter else pause)  # noqa: F405
        waited = now() - started


def wait_until(condition: Callable[[], Result], seconds: float = FOREVER, longest_pause: float = 0.05) -> Result:
    """Return the condition's first true result or, once `seconds` have passed, its last false one."""
    for _ in attempts(seconds, longest_pause):
        if result := condition():
            break
    return result

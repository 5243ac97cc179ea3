"""Our own duplicates of descriptors that we gave to the job, each kept for as long as the job has it at that number."""

from __future__ import annotations

import threading

from ..base import runtime, system
from ..base.errors import attempt
from . import processes

_mutex = threading.Lock()
# (process, number) -> ours
_kept: dict[tuple[int, int], int] = {}


def keep(process: int, number: int, ours: int) -> None:
    with _mutex:
        earlier, _kept[process, number] = _kept.get((process, number)), ours
    if earlier is not None:
        attempt(system.close, earlier)
    _timer.start()


def take(process: int, number: int) -> int | None:
    """It is the caller's to close, or to `keep` again."""
    with _mutex:
        return _kept.pop((process, number), None)


def drop_closed() -> None:
    with _mutex:
        for place, ours in list(_kept.items()):
            if processes.link(*place) != system.readlink(f"/proc/self/fd/{ours}"):
                attempt(system.close, _kept.pop(place))


_timer = runtime.Timer(0.02, drop_closed, lambda: _kept)

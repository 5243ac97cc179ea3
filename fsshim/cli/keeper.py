"""The keeper's own program: `keeper.py QUEUE HOME [FOLDER...]`, with the lock on QUEUE as descriptor 3.

Most copies are gone within moments, so it imports fsshim only once one has stayed. See copies/keeper.py.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import contextlib
import os
import sys
import time

_ROUND_SECONDS = 0.25
_IDLE_ROUNDS = 4
_COPIES_PER_SECOND = 200
# A scheduler sends these to every process of a job, and kills them all a little later.
_WARNINGS = (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP, _signal.SIGQUIT, _signal.SIGUSR1, _signal.SIGUSR2)


def main(queue: str, home: str, *folders: str) -> None:
    warnings: list[int] = []
    for number in _WARNINGS:
        _signal.signal(number, lambda number, _: warnings.append(number))
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    idle = 0
    seen: set[str] = set()
    while os.path.isdir(queue) and os.path.samestat(os.stat(queue), os.fstat(3)):  # or scratch has been cleaned
        time.sleep(max(_ROUND_SECONDS, len(seen) / _COPIES_PER_SECOND))
        names = set(os.listdir(queue))
        for name in names:
            if not os.path.exists(os.path.join(queue, name)):
                os.unlink(os.path.join(queue, name))
        idle, stayed, seen = 0 if names else idle + 1, names if warnings else names & seen, names
        if stayed:
            _keep(queue, home, folders, is_urgent=bool(warnings and warnings.pop()))
        elif idle >= _IDLE_ROUNDS:
            with contextlib.suppress(OSError):  # a copy has just arrived
                return os.rmdir(queue)


def _keep(queue: str, home: str, folders: tuple[str, ...], is_urgent: bool) -> None:
    if "fsshim" not in sys.modules:
        sys.path += [home, *folders]
        from fsshim import activation
        from fsshim.base import settings

        activation.use_settings(settings.read({}, lambda complaint: None), is_job=False)
    from fsshim.sessions import orphans

    orphans.keep(queue, is_urgent)


if __name__ == "__main__":
    main(*sys.argv[1:])

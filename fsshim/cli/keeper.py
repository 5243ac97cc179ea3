"""The keeper's own program: `keeper.py POST HOME [FOLDER...]`, with the lock on POST as descriptor 3.

Most copies are gone within moments, so it imports fsshim only once one has stayed. See staging/keeping.py.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time

_ROUND_SECONDS = 0.25
_IDLE_ROUNDS = 4
_COPIES_PER_SECOND = 200


def main(post: str, home: str, *folders: str) -> None:
    idle = 0
    seen: set[str] = set()
    while os.path.isdir(post) and os.path.samestat(os.stat(post), os.fstat(3)):  # or scratch has been cleaned
        time.sleep(max(_ROUND_SECONDS, len(seen) / _COPIES_PER_SECOND))
        names = set(os.listdir(post))
        for name in names:
            if not os.path.exists(os.path.join(post, name)):
                os.unlink(os.path.join(post, name))
        idle, stayed, seen = 0 if names else idle + 1, names & seen, names
        if stayed:
            _keep(post, home, folders)
        elif idle >= _IDLE_ROUNDS:
            with contextlib.suppress(OSError):  # a copy has just arrived
                return os.rmdir(post)


def _keep(post: str, home: str, folders: tuple[str, ...]) -> None:
    if "fsshim" not in sys.modules:
        sys.path += [home, *folders]
        from fsshim.base import settings

        settings.use(settings.read({}, lambda complaint: None))
    from fsshim.sessions import orphans

    orphans.keep(post)


if __name__ == "__main__":
    main(*sys.argv[1:])

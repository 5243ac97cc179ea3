"""What a holder has of a lock."""

from __future__ import annotations

from enum import Enum, auto


class LockMode(Enum):
    FREE = auto()
    SHARED = auto()
    EXCLUSIVE = auto()
    # It was held, but its lease has ended. It still excludes this host, until it is released.
    LOST = auto()

    @staticmethod
    def of(shared: bool) -> LockMode:
        return SHARED if shared else EXCLUSIVE


FREE, SHARED, EXCLUSIVE, LOST = LockMode

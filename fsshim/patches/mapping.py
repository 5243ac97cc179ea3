"""mmap.mmap, and through it numpy.memmap."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..patcher import Patcher


def apply(module: Any, patcher: Patcher) -> None:
    pass

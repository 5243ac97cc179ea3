"""External links."""

from __future__ import annotations

from ...patcher import Patcher


def hook(patcher: Patcher) -> None:
    pass

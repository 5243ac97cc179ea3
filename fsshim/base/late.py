"""Modules that are imported at their first use, in a form that mypy checks.

if TYPE_CHECKING:
    from ..sessions import media
else:
    media = late.Module("fsshim.sessions.media")
...
if late.load(media):
    media.begin(...)
"""

from __future__ import annotations

import sys

from . import runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Module:
    """Has the module's attributes once `load` has returned True for it."""

    __slots__ = ("_name", "_is_loaded", "__dict__")

    def __init__(self, name: str) -> None:
        self._name, self._is_loaded = name, False


def load(module: Any) -> bool:
    """Import it with no fork in the middle. False during another load on this thread, or at interpreter shutdown."""
    if not module._is_loaded and runtime.import_safely(module._name):
        module.__dict__ = vars(sys.modules[module._name])
        module._is_loaded = True
    return module._is_loaded


def is_loaded(module: Any) -> bool:
    return module._is_loaded

"""The mechanisms: staging, publishing, moving and locks. They know no ML library.

Here is only what the standard library's patches must know about a descriptor, without loading the rest to ask.
"""

from __future__ import annotations

import _io
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def is_staged(descriptor: int) -> bool:
    """Whether it is open on a copy, which lies on a local disk and stands for a file that does not."""
    if f"{__name__}.staging.opening" not in sys.modules:
        return False
    from .staging import opening

    return opening.copy_behind(descriptor) is not None


def descriptor_of(file: Any) -> Any:
    """The descriptor that fsync or flock would use. Asking one of our own handles for it would make a copy."""
    try:
        raw = file.buffer if type(file) is _io.TextIOWrapper else file
        raw = raw.raw if type(raw) in (_io.BufferedRandom, _io.BufferedWriter) else raw
        return _io.FileIO.fileno(raw) if isinstance(raw, _io.FileIO) else raw.fileno()
    except (AttributeError, OSError, ValueError):
        return file

"""One module per library, saying where to hook. Each has `apply(module, patcher)`.

The layers below take longer to import than the interpreter takes to start, so they wait for the first call on a mount.
"""

from __future__ import annotations

import sys

from ..base import report, runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def load_calls() -> Any:
    """fsshim.calls, or None if the call has to stay native."""
    try:
        return runtime.load("fsshim.calls")
    except (ImportError, OSError) as error:
        if isinstance(error, OSError) and error.errno is None:
            raise
        report.fallback("fsshim.calls", "loading", f"could not be loaded, so calls stay native: {error}")
        return None


def load_calls_to_read() -> Any:
    """Likewise for a call that only looks. A supervisor serves those, except for what this process is streaming."""
    supervision = runtime.load("fsshim.filesystem.supervision")
    streams = getattr(sys.modules.get("fsshim.files.streams"), "names", None)
    return None if supervision and supervision.is_supervised() and not streams else load_calls()


def calls_in_use() -> Any:
    """fsshim.calls, if this process may have a descriptor that it follows."""
    return runtime.loaded("fsshim.calls") or (load_calls() if "fsshim.copies.writeback" in sys.modules else None)


def is_staged(descriptor: int) -> bool:
    """Whether it is open on a copy, which lies on a local disk and stands for a file that does not."""
    calls = calls_in_use()
    return calls is not None and calls.opening.copy_behind(descriptor) is not None


def descriptor_of(file: Any) -> Any:
    """The descriptor that fsync or flock would use, or `file` itself if they would reject it."""
    calls = calls_in_use()
    try:
        return file if isinstance(file, int) else calls.file_objects.descriptor_of(file) if calls else file.fileno()
    except (AttributeError, ValueError):
        return file

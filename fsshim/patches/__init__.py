"""One module per library, saying where to hook. Each has `apply(module, patcher)`.

The layers below take longer to import than the interpreter takes to start, so they wait for the first call on a mount.
"""

from __future__ import annotations

import sys

from ..base import late, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .. import calls as calls
    from ..filesystem import supervision
else:
    calls = late.Module("fsshim.calls")
    supervision = late.Module("fsshim.filesystem.supervision")


def load_calls() -> bool:
    """Return whether `calls` can be used. If not, the call has to stay native."""
    try:
        return late.load(calls)
    except (ImportError, OSError) as error:
        if isinstance(error, OSError) and error.errno is None:
            raise
        report.notice("fsshim.calls", "loading", f"could not be loaded, so calls stay native: {error}")
        return False


def load_calls_to_read() -> bool:
    """Likewise for a call that only looks. A supervisor serves those, except for what this process is streaming."""
    if late.load(supervision) and supervision.is_supervised():
        return calls_in_use() and calls.opening.has_streams()
    return load_calls()


def calls_in_use() -> bool:
    """Likewise, but only if this process may have a descriptor that `calls` follows."""
    return late.is_loaded(calls) or ("fsshim.copies.attaching" in sys.modules and load_calls())


def is_staged(descriptor: int) -> bool:
    """Whether it is open on a copy, which lies on a local disk and stands for a file that does not."""
    return calls_in_use() and calls.opening.copy_behind(descriptor) is not None


def descriptor_of(file: Any) -> Any:
    """The descriptor that fsync or flock would use, or `file` itself if they would reject it."""
    if isinstance(file, int):
        return file
    try:
        return calls.file_objects.descriptor_of(file) if calls_in_use() else file.fileno()
    except (AttributeError, ValueError):
        return file

"""The mechanisms: staging, publishing, moving and locks. They know no ML library.

They take longer to import than the interpreter takes to start, so the standard library's patches `load()` them at
the first call on a mount, and from then on reach them as attributes of this package.
"""

from __future__ import annotations

import _io
import _thread
import sys

from .. import report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..staging import attaching as attaching
    from . import handles as handles
    from . import links as links
    from . import locking as locking
    from . import metadata as metadata
    from . import opening as opening
    from . import renaming as renaming
    from . import view as view

_loaded = False
_loading: set[int] = set()


def load() -> bool:
    """False if the call has to stay native: it comes from an import hook that this load set off, or is too late."""
    global _loaded
    if not _loaded and _thread.get_ident() not in _loading and not sys.is_finalizing():
        _loading.add(_thread.get_ident())
        try:
            __import__(__name__, fromlist=["locking", "links", "metadata", "renaming", "view", "handles"])
            globals()["attaching"] = sys.modules["fsshim.staging.attaching"]
            _loaded = True
        except (ImportError, OSError) as error:
            report.fallback(__name__, "loading", f"could not be loaded, so calls stay native: {error}")
        finally:
            _loading.discard(_thread.get_ident())
    return _loaded


def is_staged(descriptor: int) -> bool:
    """Whether it is open on a copy, which lies on a local disk and stands for a file that does not."""
    may_be = _loaded or ("fsshim.staging.copies" in sys.modules and load())
    return may_be and opening.copy_behind(descriptor) is not None


def descriptor_of(file: Any) -> Any:
    """The descriptor that fsync or flock would use. Asking one of our own handles for it would make a copy."""
    try:
        raw = file.buffer if type(file) is _io.TextIOWrapper else file
        raw = raw.raw if type(raw) in (_io.BufferedRandom, _io.BufferedWriter) else raw
        return _io.FileIO.fileno(raw) if isinstance(raw, _io.FileIO) else raw.fileno()
    except (AttributeError, OSError, ValueError):
        return file

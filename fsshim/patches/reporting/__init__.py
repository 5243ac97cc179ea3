"""The patches of FSSHIM=report. Each makes the job's own call, and looks only at the error that it raises."""

from __future__ import annotations

from ...base import late, report
from ...base.errors import is_failed_call
from ...filesystem import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from . import causes as _causes
else:
    # Under another name, since importing the module sets `causes` here.
    _causes = late.Module("fsshim.patches.reporting.causes")

# The last few files that the job has synced, after which Mountpoint for S3 answers a write with EIO.
_synced: list[str] = []


def note_sync(descriptor: int) -> None:
    if path := mounts.locate(descriptor):
        _synced[:] = [path, *_synced[:255]]


def judge(call: str, error: Exception, file: Any, *details: Any, dir_fd: int | None = None) -> None:
    """Record the error, if fsshim would have cured it. `file` is a name or a descriptor."""
    try:
        if call == "library" or is_failed_call(error):
            path = mounts.locate(file, dir_fd, follow=call != "rename", for_locks=call in ("flock", "fcntl", "library"))
            if path and late.load(_causes):
                _causes.judge(call, error, path, path in _synced, *details)
    except (ImportError, OSError, ValueError) as problem:  # the job's own error goes on
        if isinstance(problem, OSError) and not is_failed_call(problem):
            raise
        report.debug(f"could not judge {error!r}: {problem!r}")

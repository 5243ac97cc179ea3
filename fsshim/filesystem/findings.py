"""From a check's outcome to a finding. A mount has bad moments, so a failure counts only if it comes back."""

from __future__ import annotations

import errno

from ..base import system
from ..base.errors import is_failed_call
from .specimens import REFUSALS, Hangs, Unsupported, Untestable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict

    # Fields of an `answers.Answer`, in a form that passes between processes.
    Finding = Dict[str, Any]
    # It is given a name of its own to use. If it does not raise, it works, and may return further fields.
    Check = Callable[[str], object]

# These say something about the moment, and nothing about the mount. Rights explain no refusal in our own folder.
_CIRCUMSTANCES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ENOTCONN, errno.ETIMEDOUT, errno.ECONNABORTED)
_TRIES = 3
# An answer about locks decides whom they exclude. After an error that may pass, they are tried for five seconds.
_LOCK_TRIES, _PAUSE_SECONDS = 13, 0.5


def untestable(reason: str) -> Finding:
    return {"works": None, "remark": reason}


def find(check: Check, path: str) -> Finding:
    def failures_needed(error: Exception) -> int:
        return 1 if is_failed_call(error, *REFUSALS) else 2 if isinstance(error, Unsupported) else _TRIES

    return _repeat(check, path, failures_needed)


def find_for_locks(check: Check, path: str, should_work: bool) -> Finding:
    """`should_work`: the mount's options say that its locks reach other hosts, which therefore count on them."""

    def failures_needed(error: Exception) -> int:
        is_usual = isinstance(error, Unsupported) or is_failed_call(error, errno.ENOLCK, *REFUSALS)
        return _TRIES if is_usual and not should_work else _LOCK_TRIES

    return _repeat(check, path, failures_needed)


def _tells_of_the_mount(error: Exception) -> bool:
    if is_failed_call(error, errno.EMFILE):
        return getattr(error, "filename2", None) is not None  # gcsfuse's word for a folder too large to rename
    return not isinstance(error, Untestable) and not is_failed_call(error, *_CIRCUMSTANCES)


def _repeat(check: Check, path: str, failures_needed: Callable[[Exception], int]) -> Finding:
    """Each try first makes or opens a file. If the whole mount is failing, that fails too, and nothing is concluded."""
    tries = failures = 0
    while True:
        tries += 1
        try:
            fields = check(path if tries == 1 else f"{path}-try{tries}")
            return {"works": True, **(fields if isinstance(fields, dict) else {})}
        except Hangs:
            return {"works": False, "remark": "never returns", "hangs": True}
        except (Untestable, Unsupported, OSError) as error:
            if isinstance(error, OSError) and not is_failed_call(error):
                raise
            reason = f"errno {error.errno}, {error.strerror}" if isinstance(error, OSError) else str(error)
            if _tells_of_the_mount(error):
                failures += 1
                if failures >= failures_needed(error):
                    return {"works": False, "remark": reason, "errno": getattr(error, "errno", None)}
            elif tries - failures == _TRIES:
                return untestable(reason)
        if tries >= _TRIES:
            system.sleep(_PAUSE_SECONDS)

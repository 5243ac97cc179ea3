"""The summary writers in C++. They write from start to end and never sync, which every mount takes.

But rclone ends an upload when a child process closes its copy of the descriptor, and later writes fail.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ...base import report, runtime
from ...base.errors import is_failed_call
from ...base.patcher import Patcher
from ...copies import takeover
from ...filesystem import launching

_is_applied = False


def apply(module: Any, patcher: Patcher) -> None:
    patcher.set(sys.modules[__name__], "_is_applied", True)


def before_child() -> None:
    for path in launching.uploads_that_a_child_would_end() if _is_applied and runtime.process.children_started else ():
        if ".tfevents." in os.path.basename(path):
            try:
                takeover.take_over(path)
            except OSError as error:  # no reason for the child not to start
                if not is_failed_call(error):
                    raise
                report.warn(f"{path} may take no more events once a child process starts: {error}")

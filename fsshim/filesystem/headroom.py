"""Descriptors for fsshim's own work, in a job that is near its limit."""

from __future__ import annotations

import contextlib
import resource
from typing import Iterator

from ..base.errors import attempt
from . import descriptors

_LEAST = 64


@contextlib.contextmanager
def for_moving_files() -> Iterator[None]:
    """Raise the soft limit for the block, if it leaves fewer than one for each open file and a few more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft if soft == hard else min(hard, 2 * len(attempt(descriptors.own) or range(soft)) + _LEAST)
    try:
        if wanted > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        yield
    finally:
        if wanted > soft and resource.getrlimit(resource.RLIMIT_NOFILE) == (wanted, hard):  # or the job has set it
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

"""Showing that a long copy is moving."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from . import report, runtime, system
from .errors import ignoring

_PROGRESS_AFTER_SECONDS = 3.0


class Progress:
    """Silent for a few seconds; then a bar on a terminal, if tqdm is there, or else one line."""

    # When this process last copied anything.
    moved_at = 0.0

    def __init__(self, name: str, total: int) -> None:
        self._name, self._total, self._done = name, total, 0
        self._speak_at = system.now() + _PROGRESS_AFTER_SECONDS
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int) -> None:
        Progress.moved_at = system.now()
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif system.now() > self._speak_at:
            self._speak_at = float("inf")
            self._bar = self._new_bar()
            if self._bar is None:
                report.warn(f"{self._name}: {self._done / 2**20:.0f} of {self._total / 2**20:.0f} MiB so far")

    def _new_bar(self) -> Any:
        with contextlib.suppress(ImportError, AttributeError, ValueError), ignoring():
            if (screen := sys.__stderr__) and screen is sys.stderr and screen.isatty() and not report.is_quiet():
                tqdm = runtime.load("tqdm").tqdm
                label = f"fsshim: {self._name}"
                size = {} if all(os.get_terminal_size(screen.fileno())) else {"ncols": 160, "nrows": 24}
                return tqdm(desc=label, total=self._total, initial=self._done, unit="B", unit_scale=True, **size)
        return None

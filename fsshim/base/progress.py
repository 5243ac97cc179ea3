"""Showing that a long copy is moving."""

from __future__ import annotations

from . import report, system

_SILENT_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_BAR_WIDTH = 20


class Progress:
    """Silent for two seconds. Then a bar on a terminal, and one line anywhere else."""

    # When this process last copied anything.
    moved_at = 0.0

    def __init__(self, name: str, total: int) -> None:
        self._name, self._total, self._done = name, total, 0
        self._speak_at = system.now() + _SILENT_SECONDS
        self._has_bar = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        # A store can take all its time in the last close.
        if self._has_bar or system.now() > self._speak_at:
            self._speak()
        if self._has_bar:
            report.write("\n")

    def advance(self, count: int) -> None:
        Progress.moved_at = system.now()
        self._done += count
        if system.now() > self._speak_at:
            self._speak()

    def _speak(self) -> None:
        amount = f"{self._done / 2**20:.0f} of {self._total / 2**20:.0f} MiB"
        columns = report.terminal_columns()
        if columns is None or report.is_quiet():
            self._speak_at = system.FOREVER
            return report.warn(f"{self._name}: {amount} so far")
        self._speak_at, self._has_bar = system.now() + _REDRAW_SECONDS, True
        share = min(self._done / self._total, 1) if self._total else 1
        bar = f": {share:4.0%}|{'#' * int(share * _BAR_WIDTH):{_BAR_WIDTH}}| {amount}"
        # A line that wraps cannot be drawn over.
        room = max(columns - len("fsshim: ") - len(bar) - 1, 4)
        name = self._name if len(self._name) <= room else "..." + self._name[3 - room :]
        report.write(f"\rfsshim: {name}{bar}")

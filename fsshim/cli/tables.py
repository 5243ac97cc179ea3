"""Tables for people."""

from __future__ import annotations

from typing import Sequence


def show(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(str(cell)) or "-" for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines if rows else ():
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def printable(text: str) -> str:
    """Another user's file name must not steer the terminal, or pass for a line of ours."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

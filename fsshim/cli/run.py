"""Run a command with fsshim on, and publish what it leaves if it is killed."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys

from .. import activation, report

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_NOT_FOUND, _NOT_EXECUTABLE, _SIGNALLED = 127, 126, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("give a command, as in: fsshim run -- python train.py")
    environment = {**os.environ, **activation.variables_for_children(any_python=True)}
    early: list[int] = []
    child = None

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif not _came_from_terminal(number):
            child.send_signal(number)

    for number in [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the child inherits
            signal.signal(number, forward)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        print(f"fsshim: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    for number in early:
        child.send_signal(number)
    status = child.wait()
    # A shell or a launcher in between turns a death by signal into an ordinary failure.
    if status and os.name == "posix":
        _recover()
    return status if status >= 0 else _SIGNALLED - status


def _came_from_terminal(number: int) -> bool:
    """Ctrl-C reaches the whole foreground group, and a second one would cut the child's clean-up short."""
    try:
        return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(0) == os.getpgrp()
    except (OSError, AttributeError):
        return False


def _recover() -> None:
    from ..fallbacks import recovery, rescue

    for outcome in rescue.from_scratch():
        if outcome.result != recovery.IN_PROGRESS:
            report.warn(f"{outcome.path}: {outcome.result}: {outcome.detail}")

"""Run a command with fsshim on, and publish what it leaves if it is killed."""

from __future__ import annotations

import argparse
import functools
import os
import signal
import subprocess
import sys

from .. import activation
from ..base import report
from ..native import availability

_FORWARDED = "TERM INT HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU ABRT PWR URG".split()
_FROM_THE_KERNEL = 0x80  # si_code
_NOT_FOUND, _NOT_EXECUTABLE, _SIGNALLED = 127, 126, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    covers = "serve native code and child programs too, by trapping their system calls (Linux)"
    parser.add_argument("--native", action="store_true", help=covers)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("give a command, as in: fsshim run -- python train.py")
    environment = {**os.environ, **activation.variables_for_children(any_python=True)}
    if arguments.native and (obstacle := availability.obstacle()):
        raise ValueError(f"--native is not available: {obstacle}")
    try:
        if os.name == "posix":
            status = _forward_signals(command, environment, arguments.native)
        else:
            status = subprocess.call(command, env=environment)
    except OSError as error:
        print(f"fsshim: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    # A shell or a launcher in between turns a death by signal into an ordinary failure.
    if status and os.name == "posix":
        _recover()
    return status if status >= 0 else _SIGNALLED - status


def _forward_signals(command: list[str], environment: dict[str, str], native: bool) -> int:
    named = [getattr(signal, f"SIG{name}") for name in _FORWARDED if hasattr(signal, f"SIG{name}")]
    real_time = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
    # One that is ignored, as under nohup, stays so for the child too.
    awaited = {number for number in (*named, *real_time) if signal.getsignal(number) != signal.SIG_IGN}
    awaited.add(signal.SIGCHLD)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # All but Ctrl-C stay blocked afterwards, so that a second one does not cut the recovery short.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, before)
    child: supervisor.Supervised | subprocess.Popen[bytes]
    if native:
        from ..native import supervisor

        child = supervisor.Supervised(command, environment, unblock)
    else:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=unblock)
    while (status := child.poll()) is None:
        if hasattr(signal, "sigwaitinfo"):
            number, code = signal.sigwaitinfo(awaited)[:2]
        else:
            number, code = signal.sigwait(awaited), 0
        # Ctrl-C reaches the whole foreground group, and a second one would cut the child's clean-up short.
        is_from_terminal = code == _FROM_THE_KERNEL and number in (signal.SIGINT, signal.SIGQUIT)
        if number != signal.SIGCHLD and not is_from_terminal:
            child.send_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    return status


def _recover() -> None:
    from ..publish import recovery
    from . import rescue

    for outcome in rescue.from_scratch():
        if outcome.result != recovery.IN_PROGRESS:
            report.warn(f"{outcome.path}: {outcome.result}: {outcome.detail}")

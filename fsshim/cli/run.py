"""Run a command with fsshim on, and publish what it leaves if it is killed."""

from __future__ import annotations

import os
import sys

from ..activation import children
from ..base import report, settings
from ..base.errors import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse

_SIGNALLED = 128


class Arguments:
    def __init__(self, native: bool, command: list[str]) -> None:
        self.name, self.native, self.command = "run", native, command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    covers = "serve native code and child programs too, by trapping their system calls (Linux)"
    parser.add_argument("--native", action="store_true", help=covers)
    parser.add_argument("command", nargs="...", metavar="-- COMMAND...")


def parse(words: list[str]) -> Arguments | None:
    """The usual forms, since importing argparse takes longer than starting Python. None for any other."""
    native = words[:1] == ["--native"]
    command = words[native:]
    return Arguments(native, command) if command and (command[0] == "--" or command[0][:1] != "-") else None


def run(arguments: argparse.Namespace | Arguments) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("give a command, as in: fsshim run -- python train.py")
    environment = {**os.environ, **children.variables(any_python=True)}
    is_supervised = arguments.native and _needs_supervisor()
    if os.name != "posix":
        import subprocess

        return subprocess.call(command, env=environment)
    from . import running

    status = running.to_the_end(command, environment, is_supervised)
    if not settings.only_reports() and _may_have_leftovers(status):
        status = _publish_leftovers(status)
    return status if status >= 0 else _SIGNALLED - status


def _needs_supervisor() -> bool:
    if sys.platform != "linux":
        raise ValueError("--native is not available: it needs Linux")
    from ..filesystem import supervision
    from ..native import availability

    if not availability.is_needed() or supervision.is_supervised():
        return False
    if obstacle := availability.lack_of_support():
        raise ValueError(f"--native is not available: {obstacle}")
    return True


def _may_have_leftovers(status: int) -> bool:
    """Finding out for sure takes as long as several starts. A command that succeeds leaves nothing but copies."""
    from ..filesystem import scratch_roots

    return any(status or attempt(os.listdir, f"{root}/copies") for root in scratch_roots.existing_roots())


def _publish_leftovers(status: int) -> int:
    """A container or a scheduler's step ends with this process, and takes scratch and the keeper with it."""
    from ..base import runtime
    from ..publish import recovery
    from ..sessions import orphans
    from . import rescue

    # A shell or a launcher in between turns a death by signal into an ordinary failure.
    for outcome in rescue.from_scratch() if status else ():
        if outcome.result != recovery.IN_PROGRESS:
            report.warn(f"{outcome.path}: {outcome.result}: {outcome.detail}")
    return status if orphans.finish_for_children() or status else runtime.EX_IOERR

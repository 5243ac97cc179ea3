"""The fsshim command. Each module has `add_arguments(parser)` and `run(arguments)`, which returns the status."""

from __future__ import annotations

import os
import sys

from .. import activation
from ..base import report, settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each is the module of that name, with `_` for `-`.
_COMMANDS = (
    "doctor",
    "drain",
    "pending",
    "probe",
    "recover",
    "run",
    "site-install",
    "sitecustomize",
    "summary",
    "verify-locks",
)
# Work that waits for a mount must be able to reach it, even if the site has since chosen to leave that mount alone.
_FOR_EVERY_MOUNT = ("drain", "pending", "recover", "verify-locks")
_USAGE_ERROR = 2
# The command was not found, or was ended by SIGHUP, SIGINT, SIGKILL, SIGPIPE or SIGTERM.
_NOT_THE_MOUNT = (127, 129, 130, 137, 141, 143)


def main(argv: list[str] | None = None) -> int:
    name, arguments = _parse(sys.argv[1:] if argv is None else argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="surrogateescape")  # file names need not be valid text
    try:
        activation.start_command(_settings_for(name), is_job=name == "run")
        status: int = _run_job(arguments) if name == "run" else _module(name).run(arguments)
        return status
    except (OSError, ValueError) as error:
        print(f"fsshim: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return 130


def _parse(argv: list[str]) -> tuple[str, Any]:
    """Only the chosen command is imported, since a job waits for `run` to start."""
    if argv[:1] == ["run"] and (usual := _module("run").parse(argv[1:])):
        return "run", usual
    import argparse

    parser = argparse.ArgumentParser(prog="fsshim", description="Run unchanged jobs on mounts that are not disks.")
    parser.add_argument("--version", action="version", version=f"fsshim {settings.VERSION}")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name in argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS:
        module = _module(name)
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    arguments = parser.parse_args(argv)
    return arguments.name, arguments


def _module(command: str) -> Any:
    return __import__(f"{__name__}.{command.replace('-', '_')}", fromlist=["run"])


def _settings_for(command: str) -> settings.Settings:
    if command in ("run", "drain"):  # a job, and its epilog, go on despite a bad setting
        chosen = activation.settings_for_job()
    else:
        settings.switch()
        chosen = activation.read_settings({})
    if command in _FOR_EVERY_MOUNT:
        chosen.mounts, chosen.skip_mounts = None, ()
    return chosen


def _run_job(arguments: Any) -> int:
    if arguments.native and settings.only_reports():
        report.warn("FSSHIM=report changes no call, so --native is left out")
        arguments.native = False
    status: int = _module("run").run(arguments)
    if status and report.state.log:
        report.state.log.job_failed(has_children=True)
    if status and status not in _NOT_THE_MOUNT and not arguments.native and os.name == "posix":
        from ..activation import hint

        hint.after_command(arguments.command[arguments.command[0] == "--" :])
    return status

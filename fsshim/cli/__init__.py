"""The fsshim command. Each module has `add_arguments(parser)` and `run(arguments)`, which returns the status."""

from __future__ import annotations

import argparse
import sys

from .. import activation
from ..base import settings
from . import doctor, probe, recover, run, site_install, sitecustomize, verify_locks

_COMMANDS = {
    "doctor": doctor,
    "probe": probe,
    "recover": recover,
    "run": run,
    "site-install": site_install,
    "sitecustomize": sitecustomize,
    "verify-locks": verify_locks,
}
_USAGE_ERROR = 2


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fsshim", description="Run unchanged jobs on mounts that are not disks.")
    parser.add_argument("--version", action="version", version=f"fsshim {settings.VERSION}")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    arguments = parser.parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="surrogateescape")  # file names need not be valid text
    try:
        settings.switch()
        settings.use(activation.read_settings({}))
        status: int = _COMMANDS[arguments.name].run(arguments)
        return status
    except (OSError, ValueError) as error:
        print(f"fsshim: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return 130

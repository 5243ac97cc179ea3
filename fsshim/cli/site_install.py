"""Install or upgrade fsshim for a whole site, and print its module file.

Each PYTHON is one of the site's own interpreters. A hook in its standard library keeps fsshim on there, and in its
venvs, when a job replaces PYTHONPATH. They are remembered, so an upgrade need not name them.
"""

from __future__ import annotations

import argparse
import os
import re
import sys

_MODULE_FILE = """\
#%Module
module-whatis {{Run unchanged jobs on mounts that refuse locks, renames or random writes}}
set site {site}
# The link is read now, so that a job keeps its release through an upgrade or a removal.
setenv FSSHIM_SITE [file join $site [file readlink $site/current]]
prepend-path PYTHONPATH $site/hook
prepend-path PATH $site/bin"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a folder that every node sees, such as /opt/fsshim")
    parser.add_argument("pythons", metavar="PYTHON", nargs="*", default=[])
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--remove", action="store_true", help="switch it off for new jobs; running ones keep it")
    action.add_argument("--purge", action="store_true", help="delete its files and hooks, once those jobs have ended")


def run(arguments: argparse.Namespace) -> int:
    from .site_folder import SiteFolder  # its imports would slow the start of every other command

    if not arguments.folder or re.search(r"[:\n]", os.path.abspath(arguments.folder)):
        raise ValueError(f"{arguments.folder!r} cannot be on PYTHONPATH: give a folder with no colon or line break")
    if arguments.pythons and (arguments.remove or arguments.purge):
        raise ValueError("--remove and --purge take only the folder")
    site = SiteFolder(os.path.abspath(os.path.expanduser(arguments.folder)))
    os.umask(0o022)  # every user must be able to read it
    if arguments.remove:
        site.remove()
        _say("off for jobs that load the module from now on; use --purge when the others have ended")
    elif arguments.purge:
        site.purge()
        _say(f"deleted from {site.path} and from the site's interpreters; delete the module file too")
    else:
        interpreters = site.install(arguments.pythons, _say)
        _say(f"installed {site.path / 'current'} -> {os.readlink(site.path / 'current')}")
        versions = ", ".join(site.compiled_versions())
        _say(f"compiled for Python {versions}; for another to start as fast, repeat this with its python3.N on PATH")
        for interpreter in interpreters:
            _say(f"hooked {interpreter.library}")
        if not interpreters:
            _say("no PYTHON was named, so it is off in every job that replaces PYTHONPATH")
        print(_MODULE_FILE.format(site=_as_tcl_word(str(site.path))))
    return 0


def _as_tcl_word(text: str) -> str:
    return re.sub(r'[\s\\"$;\[\]{}]', r"\\\g<0>", text)


def _say(text: str) -> None:
    print(f"fsshim: {text}", file=sys.stderr)

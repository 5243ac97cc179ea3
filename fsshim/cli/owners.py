"""Recovering each scratch folder on this node in a process of its owner. Root itself never looks inside one."""

from __future__ import annotations

import argparse
import contextlib
import copy
import importlib
import json
import os
import pkgutil
import pwd
import re
import stat
from typing import Iterator, NamedTuple, NoReturn

from ..base import runtime, settings, system
from ..base.errors import attempt
from ..base.pathnames import basename, dirname, join
from ..filesystem import mounts, scratch_roots
from ..publish import recovery
from ..publish.recovery import Outcome
from . import rescue

_NOBODY = 65534
_PASSED_ON = ("FSSHIM", "SLURM_JOB", "PBS_JOBID", "LSB_JOBID", "LANG", "LC_", "LD_LIBRARY_PATH", "PATH")
_PARTS = ("calls", "copies", "filesystem", "locks", "publish", "sessions.sqlite")


class Root(NamedTuple):
    path: str
    user: str
    uid: int
    gid: int


def add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="FOLDER", nargs="*", help="a further place for scratch, such as a TMPDIR")


def recover_each(folders: list[str], dry_run: bool) -> Iterator[tuple[Root, Outcome]]:
    """They all start at once, so that one user's dead mount does not keep the others' work from theirs."""
    roots = _roots(folders)
    if any(root.uid != os.geteuid() for root in roots):
        _import_all()
    for root, (child, answers) in [(root, _start(root, dry_run)) for root in roots]:
        with open(answers, "rb") as lines:
            yield from ((root, Outcome(*json.loads(line))) for line in lines if line.endswith(b"\n"))
        ending = attempt(system.waitpid, child, 0)
        if ending and ending[1]:
            yield root, Outcome(recovery.FAILED, root.path, "the process that was recovering it died")


def _roots(folders: list[str]) -> list[Root]:
    given = [os.path.realpath(os.path.expanduser(folder)) for folder in folders]
    for folder in given:
        system.listdir(folder)  # a wrong folder is an error, and not one with nothing in it
    parents = [dirname(folder) if re.fullmatch(r"fsshim-\d+", basename(folder)) else folder for folder in given]
    roots = []
    for parent in dict.fromkeys([*parents, *map(dirname, scratch_roots.possible_roots())]):
        may_list = os.geteuid() == 0 and (parent in parents or mounts.mount_of(parent).is_disk)
        names = attempt(system.listdir, parent) if may_list else None
        for name in sorted(names or [f"fsshim-{os.geteuid()}"]):
            found = attempt(system.lstat, join(parent, name)) if name.startswith("fsshim-") else None
            if found and stat.S_ISDIR(found.st_mode) and name == f"fsshim-{found.st_uid}":
                roots.append(Root(join(parent, name), *_account(found)))
    return roots


def _account(folder: os.stat_result) -> tuple[str, int, int]:
    try:
        account = pwd.getpwuid(folder.st_uid)
    except KeyError:  # as for a container's user
        return str(folder.st_uid), folder.st_uid, folder.st_gid or _NOBODY
    return account.pw_name, account.pw_uid, account.pw_gid


def _import_all() -> None:
    """Other users may be unable to read this interpreter's files."""
    names = ["ctypes", "encodings.idna", "fcntl", "mmap", "sqlite3", "ssl"]
    for part in _PARTS:
        folder = join(dirname(dirname(__file__)), *part.split("."))
        names += [module.name for module in pkgutil.iter_modules([folder], f"fsshim.{part}.")]
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def _start(root: Root, dry_run: bool) -> tuple[int, int]:
    reading, writing = system.pipe()
    child = system.fork()
    if not child:
        system.close(reading)
        _recover(root, dry_run, writing)
    system.close(writing)
    return child, reading


def _recover(root: Root, dry_run: bool, pipe: int) -> NoReturn:
    def send(outcome: Outcome) -> None:
        answers.write(json.dumps([outcome.result, outcome.path, outcome.detail]) + "\n")

    status = 1
    try:
        with open(pipe, "w", buffering=1) as answers:
            try:
                _become(root)
                for outcome in rescue.from_scratch(dry_run):
                    send(outcome)
                runtime.finish()
            except Exception as error:
                send(Outcome(recovery.FAILED, root.path, repr(error)))
        status = 0
    finally:
        system._exit(status)


def _become(root: Root) -> None:
    if root.uid != os.geteuid():
        system.setgroups(os.getgrouplist(root.user, root.gid))
        system.setgid(root.gid)
        system.setuid(root.uid)
        system.chdir("/")
        # The user can read the environment of any program that recovery starts.
        for name in [name for name in os.environ if not name.startswith(_PASSED_ON)]:
            del os.environ[name]
    chosen = copy.copy(settings.current())
    chosen.scratch = os.environ["FSSHIM_SCRATCH"] = dirname(root.path)
    settings.use(chosen)

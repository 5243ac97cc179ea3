"""Running commands under `fsshim run --native`."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import Unavailable, enter_container

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
SUPERVISE = ["-m", "fsshim", "run", "--native", "--"]
# Python that makes plain system calls, and so stands for any native program.
UNPATCHED = ["env", "FSSHIM=0", "python"]
# A prefix. The job is the first process of its own, and when that ends the kernel kills the rest.
IN_A_CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
# With no mount that lacks anything there would be no supervisor, and other tests' mounts come and go.
NEEDED = {"FSSHIM_ASSUME": "/no/such/folder=no-rename"}
MOUNTS = ["s3", "databricks", "hdfs", "azureml", "nolocks-38", "rclone"]

_OBEY = """
    import fcntl, mmap, os, signal, struct, sys, threading
    for line in sys.stdin:
        try:
            print(repr(eval(line, globals())))
        except OSError as error:
            print(repr(f"errno {error.errno}"))
"""


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            raise Unavailable(f"{program} is not installed")


def under_runc(user):
    """A prefix."""
    require("runc")
    if os.geteuid() or not enter_container.PROFILE.exists():
        raise Unavailable("it needs root, and the profile in golang-github-containers-common")
    return [sys.executable, "-I", enter_container.__file__, user]


def start(jobs, *command, on_disks=False, **options):
    from fsshim.native.availability import obstacle

    if reason := obstacle():
        raise Unavailable(reason)
    if os.environ.get("NATIVE_UNDER_RUNC"):
        options.setdefault("prefix", under_runc(0))  # the owner of the tests' folders, but with no capability
    env = NEEDED if on_disks else {}
    return jobs.start_python(*SUPERVISE, *command, shim=False, env={**env, **options.pop("env", {})}, **options)


def run(jobs, *command, check=True, timeout=240, **options):
    __tracebackhide__ = True
    return start(jobs, *command, **options).finish(timeout, check)


def shell(jobs, script, **options):
    __tracebackhide__ = True
    return run(jobs, "sh", "-ec", script, **options)


def unpatched(jobs, code, *args, **options):
    __tracebackhide__ = True
    return run(jobs, *UNPATCHED, jobs.script(code), *args, **options)


def supervisor_of(job):
    """The id of the first child of `fsshim run`."""
    return int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[0])


def static_client(folder):
    require("gcc")
    subprocess.run(["gcc", "-static", "-o", folder / "client", PROGRAMS / "client.c"], check=True)
    return folder / "client"


class Puppet:
    """A process that evaluates one expression at a time. `how` is "native", "patched" or "plain"."""

    def __init__(self, jobs, how="native", **options):
        script = jobs.script(_OBEY)
        if how == "native":
            self.job = start(jobs, *UNPATCHED, script, **options)
        else:
            self.job = jobs.start_python(script, shim=how == "patched", **options)

    def __call__(self, expression):
        self.job.send(expression)
        return self.answer()

    def answer(self):
        return ast.literal_eval(self.job.expect())

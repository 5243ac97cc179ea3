"""Private copies of interpreters, which a site install may hook, and the environment that its module file gives."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from support import Unavailable

PLAIN_PATH = "/usr/bin:/bin"
WHERE = "import os, sys, sysconfig; print(os.path.realpath(sys.executable), sysconfig.get_path('stdlib'), sep='\\n')"


def program_and_library(python):
    if not Path(python).exists():
        raise Unavailable(f"there is no {python}")
    return map(Path, subprocess.check_output([python, "-Ic", WHERE], text=True).splitlines())


def copy_interpreter(python, prefix):
    """Its standard library is a folder of links to the original's files, and it has no packages."""
    program, library = program_and_library(python)
    own_library, copy = prefix / "lib" / library.name, prefix / "bin" / "python3"
    own_library.mkdir(parents=True)
    copy.parent.mkdir()
    shutil.copy(program, copy)
    copy.with_name("python").symlink_to(copy.name)
    for entry in library.iterdir():
        if entry.name not in ("site-packages", "__pycache__", "sitecustomize"):
            (own_library / entry.name).symlink_to(entry)
    for shared in library.parent.glob("lib*.so*"):  # a conda build finds these relative to itself
        (prefix / "lib" / shared.name).symlink_to(shared)
    assert list(program_and_library(copy)) == [copy, own_library], "a hook would land in the original"
    return copy


def new_venv(base, folder):
    subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"


def site_packages(python):
    return next(python.parents[1].glob("lib/python*/site-packages"))


def module_load(module_file):
    """The variables that `module load` sets."""
    if not shutil.which("modulecmd"):
        raise Unavailable("environment-modules is not installed")
    script = 'eval "$(modulecmd sh load "$0")" && exec python3 -Ic "import json, os; print(json.dumps({**os.environ}))"'
    output = subprocess.check_output(["sh", "-c", script, module_file], env={"PATH": PLAIN_PATH, "LANG": "C.UTF-8"})
    return {name: value for name, value in json.loads(output).items() if name.startswith(("FSSHIM", "PATH", "PYTHON"))}


def with_first_on_path(python, variables):
    return {**variables, "PATH": f"{python.parent}{os.pathsep}{variables['PATH']}"}

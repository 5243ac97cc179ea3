"""Builds the test environments, and runs the tests and the linters in the current one.

One pytest run drives everything: its jobs start the interpreters of the other environments.
"""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
ENVIRONMENTS = ROOT / ".nox"
REQUIREMENTS = ROOT / "tests" / "requirements"

# Tests spend much of their time waiting, so five workers suit even two cores.
WORKERS = "--numprocesses=5"
# These take longest to build, so they start first.
LARGEST = ["current", "detectron2", "old"]
# Two runs of micromamba can trip over each other in the package cache that they share.
MICROMAMBA = threading.Lock()

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]


class BuildFailed(Exception):
    pass


def call(*command):
    # Captured, because parallel builds would interleave their output.
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise BuildFailed(f"{' '.join(map(str, command))} failed:\n{done.stdout[-3000:]}")


def pip_install(prefix, *args):
    # Compiling every module takes longer than the install, and the tests import few of them.
    call(prefix / "bin" / "python", "-m", "pip", "install", "--no-compile", *args)


def conda_create(prefix, *args):
    if not shutil.which("micromamba"):
        raise BuildFailed("micromamba is not on PATH")
    shutil.rmtree(prefix, ignore_errors=True)
    with MICROMAMBA:
        call("micromamba", "create", "--yes", "--no-pyc", "--prefix", prefix, "--channel", "conda-forge", *args)


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in [shutil.which(f"python{version}"), *sorted(pyenv.glob(f"versions/*/bin/python{version}"))]:
        # A pyenv shim is on PATH even when it refuses to run, and Debian ships ensurepip separately.
        check = [candidate, "-c", "import ensurepip"]
        if candidate and subprocess.run(check, capture_output=True).returncode == 0:
            return candidate
    return None


def create_for_this_python(prefix, requirements):
    # Never cleared, so that a new requirement costs seconds.
    call(sys.executable, "-m", "venv", prefix)
    pip_install(prefix, "-r", requirements)
    for bare in REQUIREMENTS.glob(f"{requirements.stem}-no-deps.txt"):
        pip_install(prefix, "--no-deps", "-r", bare)


def create_from_conda(prefix, requirements):
    conda_create(prefix, "--file", requirements)


def create_for_python(version, prefix, requirements):
    python = find_python(version)
    if python:
        call(python, "-m", "venv", prefix)
        # The pip that came with early 3.8 releases cannot do an editable install from pyproject.toml.
        pip_install(prefix, "pip>=21.3")
    elif shutil.which("micromamba"):
        conda_create(prefix, f"python={version}", "pip")
    else:
        raise BuildFailed(f"found neither Python {version} nor micromamba")
    pip_install(prefix, "-r", requirements)


def creator(requirements):
    """The first line of a requirements file says what it is for: `# python`, `# python 3.8` or `# conda`."""
    installer, *version = requirements.read_text().partition("\n")[0].split()[1:]
    if installer == "conda":
        return create_from_conda
    return functools.partial(create_for_python, *version) if version else create_for_this_python


# The quick environment is a part of the current one, so a full run has no use for it.
NAMES = sorted(file.stem for file in REQUIREMENTS.glob("*.txt") if not file.stem.endswith(("-no-deps", "quick")))


def digest(*files):
    # With the checkout's path, because the editable install points at it.
    return hashlib.sha256(b"\0".join([bytes(ROOT), *(file.read_bytes() for file in files)])).hexdigest()


def holds(stamp, value):
    return stamp.exists() and stamp.read_text() == value


def build(name):
    """Bring one environment up to date."""
    prefix, requirements = ENVIRONMENTS / name, REQUIREMENTS / f"{name}.txt"
    wanted = digest(*sorted(REQUIREMENTS.glob(f"{name}*.txt")))
    if not holds(prefix / "requirements.stamp", wanted):
        (prefix / "fsshim.stamp").unlink(missing_ok=True)
        creator(requirements)(prefix, requirements)
        (prefix / "requirements.stamp").write_text(wanted)

    # Even an editable install copies the start-up files, so a change to them needs a new one.
    start_up = sorted(file for file in (ROOT / "sitecustomize").iterdir() if file.is_file())
    wanted = digest(ROOT / "pyproject.toml", *start_up)
    if (prefix / "bin" / "pip").exists() and not holds(prefix / "fsshim.stamp", wanted):  # else it only has programs
        pip_install(prefix, "--no-deps", "--editable", ROOT)
        (prefix / "fsshim.stamp").write_text(wanted)


def prepare(session, names):
    """Build environments side by side. Only the one that runs pytest is essential: the others' tests can skip."""

    def attempt(name):
        reason = ENVIRONMENTS / f"{name}.unavailable"
        started = time.monotonic()
        try:
            build(name)
        except BuildFailed as error:
            reason.write_text(str(error))
            session.warn(f"No {name} environment: {error}")
            return False
        reason.unlink(missing_ok=True)
        session.log(f"The {name} environment is ready ({time.monotonic() - started:.0f} s)")
        return True

    ENVIRONMENTS.mkdir(exist_ok=True)
    session.log("Preparing environments; the first time takes a few minutes")
    names = sorted(names, key=lambda name: name not in LARGEST)
    # A build waits for downloads about half of the time.
    with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:
        ready = dict(zip(names, pool.map(attempt, names)))
    for name in ("current", "quick"):
        if not ready.get(name, True):
            session.error(f"The {name} environment could not be built")


def run(session, module, *args, environment="current"):
    # The environments are installed without bytecode, so let it be written on first use.
    env = {"FSSHIM": "0", "PYTHONDONTWRITEBYTECODE": ""}
    session.run(str(ENVIRONMENTS / environment / "bin" / "python"), "-m", module, *args, env=env)


@nox.session
def environments(session):
    """Build the environments that are named after --, or all, and run nothing."""
    prepare(session, session.posargs or NAMES)


@nox.session
def tests(session):
    """Run the tests. Arguments after -- go to pytest."""
    prepare(session, NAMES)
    # In a full run, a file's tests stay together to share their guest, server or import of TensorFlow.
    scheduling = ["--dist=worksteal"] if session.posargs else ["--dist=loadfile", "--no-loadscope-reorder"]
    run(session, "pytest", WORKERS, *scheduling, *session.posargs)


@nox.session
def quick(session):
    """Run the tests that tests/quick.list names, in a small environment. Arguments after -- go to pytest."""
    prepare(session, ["quick"])
    lines = (ROOT / "tests" / "quick.list").read_text().splitlines()
    selection = [line for line in lines if line and not line.startswith("#")]
    run(session, "pytest", WORKERS, "--dist=worksteal", *selection, *session.posargs, environment="quick")


@nox.session
def lint(session):
    """Check style and types."""
    prepare(session, ["current"])
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")
    run(session, "mypy", "fsshim")

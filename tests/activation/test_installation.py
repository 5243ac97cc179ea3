"""Each way in works from each kind of install. The other tests all use an editable one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import Unavailable
from support.environments import interpreter

PROJECT = Path(__file__).resolve().parents[2]
SYSTEM_PYTHON = Path("/usr/bin/python3")
RENAME = """
    import os, subprocess, sys
    {way}
    os.chdir(sys.argv[1])
    open("a", "w").close()
    os.rename("a", "b")
    subprocess.run([sys.executable, "-c", "import os; os.rename('b', 'c')"], check=True)
    os.unlink("c")
"""


def call(*command):
    subprocess.run(command, check=True, capture_output=True)


def pip_install(python, *what):
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *what)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in "fsshim", "sitecustomize":
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(PROJECT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ["init"], ["add", "."], ["commit", "-m", "Add everything"]:
        call(*git, *step)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)  # by way of an sdist
    return next(folder.glob("*.whl"))


def new_environment(base, folder):
    if not Path(base).exists():
        raise Unavailable(f"there is no {base}")
    call(base, "-m", "venv", "--without-pip", folder)
    return folder / "bin" / "python"


@pytest.mark.parametrize("base, source", [(SYSTEM_PYTHON, "wheel"), (sys.executable, "git")], ids=["wheel", "git"])
def test_all_four_ways_in(base, source, wheel, repository, tmp_path, mount, jobs):
    python = new_environment(base, tmp_path / "venv")
    pip_install(python, wheel if source == "wheel" else f"git+{repository.as_uri()}")
    folder, plain = mount("azureml").path, RENAME.format(way="")
    options = {"python": python, "shim": False}
    assert "Errno 30" in jobs.run(plain, folder, check=False, **options).stderr

    jobs.run(plain, folder, python=python)
    jobs.run(RENAME.format(way="import fsshim.auto"), folder, **options)
    jobs.python(python.with_name("fsshim"), "run", "--", python, jobs.script(plain), folder, **options)
    site = jobs.cli("sitecustomize", **options).stdout.strip()
    jobs.run(plain, folder, env={"PYTHONPATH": site}, **options)
    assert jobs.run(plain, folder, env={"PYTHONPATH": site, "FSSHIM": "0"}, check=False, **options).returncode == 1


def test_a_target_folder_serves_any_python_and_chains_to_its_sitecustomize(wheel, tmp_path, mount, jobs):
    python = new_environment(interpreter("old"), tmp_path / "venv")
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "target", wheel)
    options = {"python": python, "shim": False}
    site = jobs.cli("sitecustomize", env={"PYTHONPATH": tmp_path / "target"}, **options).stdout.strip()
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "sitecustomize.py").write_text("print('theirs')")
    folder = mount("azureml").path

    both = os.pathsep.join([site, str(tmp_path / "theirs")])
    assert jobs.run(RENAME.format(way=""), folder, env={"PYTHONPATH": both}, **options).stdout == "theirs\n" * 2
    # With no .pth file, install() has to reach children by itself.
    jobs.run(RENAME.format(way="import fsshim.auto"), folder, env={"PYTHONPATH": tmp_path / "target"}, **options)


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.7"])
def test_a_python_that_is_too_old_says_so_only_when_asked(version, tmp_path, jobs):
    python = next(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), None)
    if not python:
        raise Unavailable(f"pyenv has no Python {version}")
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    path = os.pathsep.join(map(str, [PROJECT / "sitecustomize", tmp_path]))
    code = "import sys; print('fsshim' in sys.modules)"
    line = f"fsshim: off in Python {version}, because it needs 3.8 or later\n"
    for switch, said in (None, ""), ("0", ""), ("1", line):
        done = jobs.python("-B", "-c", code, python=python, env={"PYTHONPATH": path, "FSSHIM": switch})
        assert (done.stdout, done.stderr) == ("theirs\nFalse\n", said)


def test_the_readme_example_shows_what_fell_back(tmp_path):
    environment = {**os.environ, "VENV": str(tmp_path / "venv"), "TMPDIR": str(tmp_path), "PIP_COMPILE": "0"}
    done = subprocess.run([PROJECT / "scripts" / "example"], env=environment, capture_output=True, text=True)
    assert "[0.5, 1.5, 2.5]" in done.stdout, done.stderr
    said = [line for line in done.stderr.splitlines() if line.startswith("fsshim:")]
    assert said and all(line.startswith(f"fsshim: {tmp_path}/") for line in said)
    assert all(kind in done.stdout.splitlines()[-1] for kind in ("flock", "staging", "rename"))

"""`fsshim site-install`, as an administrator and the site's users meet it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.environments import interpreter
from support.jobs import Jobs
from support.sites import (
    PLAIN_PATH,
    copy_interpreter,
    module_load,
    new_venv,
    program_and_library,
    site_packages,
    with_first_on_path,
)
from support.trees import contents
from support.waiting import eventually

PROJECT = Path(__file__).resolve().parents[2]
DEBIAN = "/usr/bin/python3"  # it has a sitecustomize.py in its standard library
APPEND = "import sys\nwith open(sys.argv[1], 'a') as log: log.write('+')"
ACTIVE_FROM = "import sys; m = sys.modules.get('fsshim'); print(m.__file__ if m and m.status()['active'] else 'off')"


class Site:
    """It is installed by an administrator whose umask would keep everyone else out."""

    def __init__(self, folder, jobs, bases):
        self.path, self.module_file, self._jobs = folder / "opt é [1] $x" / "fsshim", folder / "module", jobs
        self.pythons = {name: copy_interpreter(base, folder / name) for name, base in bases.items()}
        self.libraries_before = self.libraries()
        self.module_file.write_text(self.command(*self.pythons.values()).stdout, encoding="utf-8")
        self.loaded = module_load(self.module_file)

    def command(self, *arguments, **options):
        strict = ["sh", "-c", 'umask 077 && exec "$@"', "sh"]
        options = {"shim": False, "env": {"PATH": PLAIN_PATH}, "prefix": strict, **options}
        return self._jobs.cli("site-install", self.path, *arguments, **options)

    def libraries(self):
        folders = [next(python.parents[1].glob("lib/python3.*")) for python in self.pythons.values()]
        return [sorted(set(os.listdir(folder)) - {"__pycache__"}) for folder in folders]

    def user(self, python, **variables):
        """Options for a job of a user who has loaded the module."""
        return {"python": python, "shim": False, "env": {**with_first_on_path(python, self.loaded), **variables}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    bases = {"debian": DEBIAN, "oldest": interpreter("py38"), "newest": interpreter("py314")}
    with Jobs(tmp_path_factory.mktemp("jobs")) as jobs:
        yield Site(tmp_path_factory.mktemp("site"), jobs, bases)


@pytest.fixture
def own_site(tmp_path, jobs):
    return Site(tmp_path, jobs, {"debian": DEBIAN})


@pytest.fixture
def log(mount):
    m = mount("s3")
    (m.backing / "log").write_text("old")
    return m


def doctor(site, jobs, python, folder, **variables):
    options = site.user(python, **variables)
    return jobs.python(site.path / "bin" / "fsshim", "doctor", folder, check=False, **options)


@pytest.mark.parametrize("name", ["debian", "oldest", "newest"])
def test_the_sites_interpreters_and_their_venvs_stay_on_when_pythonpath_is_replaced(name, site, log, jobs, tmp_path):
    base = site.pythons[name]
    venv = new_venv(base, tmp_path / "venv")
    jobs.run(APPEND, log.path / "log", **site.user(base))
    jobs.run(APPEND, log.path / "log", **site.user(base, PYTHONPATH="."))
    assert "Error" not in jobs.run(APPEND, log.path / "log", **site.user(venv, PYTHONPATH=".")).stderr
    assert contents(log.backing) == {"log": b"old+++"}
    assert jobs.run(ACTIVE_FROM, **site.user(venv, FSSHIM="0")).stdout == "off\n"
    assert jobs.run(ACTIVE_FROM, python=venv, shim=False).stdout == "off\n", "the module is not loaded"


def test_another_interpreter_is_on_until_pythonpath_is_replaced_and_the_doctor_says_why(site, log, jobs, tmp_path):
    python = new_venv(interpreter("py312"), tmp_path / "venv")
    jobs.run(APPEND, log.path / "log", **site.user(python))
    assert contents(log.backing) == {"log": b"old+"}
    assert doctor(site, jobs, python, log.path).returncode == 0

    assert jobs.run(ACTIVE_FROM, **site.user(python, PYTHONPATH=".")).stdout == "off\n"
    done = doctor(site, jobs, python, log.path, PYTHONPATH=".")
    assert done.returncode == 1 and "not one of the site's interpreters" in done.stdout

    (tmp_path / "sitecustomize.py").touch()
    done = doctor(site, jobs, site.pythons["debian"], log.path, PYTHONPATH=tmp_path)
    assert done.returncode == 1 and "hides the site's hook" in done.stdout


def test_pip_and_the_import_system_see_only_fsshim(site, jobs, tmp_path):
    python = new_venv(site.pythons["debian"], tmp_path / "venv")
    shutil.copytree(site_packages(interpreter("py311")) / "pip", site_packages(python) / "pip")
    assert jobs.python("-m", "pip", "freeze", "--all", **site.user(python)).stdout == ""
    code = "import pkgutil; print(*(module.name for module in pkgutil.iter_modules()))"
    before = jobs.python("-c", code, python=python, shim=False).stdout.split()
    assert set(jobs.python("-c", code, **site.user(python)).stdout.split()) - set(before) == {"fsshim"}


@pytest.mark.parametrize("wrapt", [None, "__version__ = '1.0.0'"], ids=["none", "ancient"])
@pytest.mark.parametrize("environment", ["old", "current"])
def test_libraries_are_patched_whatever_wrapt_the_user_has(environment, wrapt, site, mount, jobs, tmp_path):
    python = new_venv(interpreter(environment), tmp_path / "venv")
    for entry in site_packages(interpreter(environment)).iterdir():
        if entry.name.startswith(("h5py", "numpy", "six")):
            (site_packages(python) / entry.name).symlink_to(entry)
    if wrapt:
        (site_packages(python) / "wrapt.py").write_text(wrapt)
    code = """
        import sys, h5py
        for name in "ab":
            with h5py.File(sys.argv[1], "a") as file:
                file[name] = [1, 2]
        try:
            import wrapt
            print(wrapt.__version__)
        except ImportError:
            print("none")
    """
    m = mount("s3")
    assert jobs.run(code, m.path / "x.h5", **site.user(python)).stdout == ("1.0.0\n" if wrapt else "none\n")
    assert (
        jobs.run("import sys, h5py; print(*h5py.File(sys.argv[1]))", m.backing / "x.h5", shim=False).stdout == "a b\n"
    )


@pytest.mark.parametrize("install", ["site", "pip"])
def test_a_library_that_was_imported_first_is_patched(install, site, jobs, tmp_path):
    python = new_venv(interpreter("current"), tmp_path / "venv")
    for name in "h5py", "h5py.libs", "numpy", "numpy.libs":
        (site_packages(python) / name).symlink_to(site_packages(interpreter("current")) / name)
    options = site.user(python, FSSHIM="0") if install == "site" else {"shim": False}
    code = "import h5py, os; os.environ['FSSHIM'] = '1'; import fsshim.auto; print(fsshim.status()['patches']['h5py'])"
    assert jobs.run(code, **options).stdout == "applied\n"


@pytest.mark.parametrize("place", ["library", "site-packages", "PYTHONPATH"])
def test_the_sitecustomize_that_was_there_runs_once(place, own_site, jobs, tmp_path):
    python = new_venv(own_site.pythons["debian"], tmp_path / "venv")
    _, library = program_and_library(python)
    (library / "sitecustomize.py").unlink()  # the link to Debian's own
    folder = {"library": library, "site-packages": site_packages(python), "PYTHONPATH": jobs.cwd}[place]
    (folder / "sitecustomize.py").write_text("print('theirs'); MARK = 'same module'")
    code = "import sitecustomize, sys; print(sitecustomize.MARK, 'fsshim' in sys.modules)"
    paths = [f"{own_site.loaded['PYTHONPATH']}:{jobs.cwd}", *(["elsewhere"] if place != "PYTHONPATH" else [])]
    for path in paths:
        done = jobs.run(code, **own_site.user(python, PYTHONPATH=path))
        assert (done.stdout, done.stderr) == ("theirs\nsame module True\n", "")
    done = jobs.run(code, python=python, shim=False, env={"PYTHONPATH": jobs.cwd})
    assert (done.stdout, done.stderr) == ("theirs\nsame module False\n", "")


@pytest.mark.parametrize("switch", [None, "1"])
def test_a_users_own_fsshim_is_the_one_that_runs(switch, site, log, jobs):
    options = site.user(interpreter("py311"), FSSHIM=switch)
    assert jobs.run(ACTIVE_FROM, **options).stdout == f"{PROJECT}/fsshim/__init__.py\n"
    jobs.run(APPEND, log.path / "log", **options)
    assert contents(log.backing) == {"log": b"old+"}


def test_every_user_can_read_it_and_nobody_compiles_it(site, jobs):
    for path in [site.path.parent, *site.path.parent.rglob("*"), *site.pythons["debian"].parents[1].rglob("sitec*/*")]:
        assert path.stat().st_mode & 0o007 == (0o005 if path.is_dir() or path.parent.name == "bin" else 0o004), path
    for python in site.pythons.values():
        said = jobs.python("-Bvc", "pass", **site.user(python)).stderr.splitlines()
        ours = [line for line in said if line.startswith("# code object from") and "/fsshim/" in line]
        assert len(ours) > 10 and all(line.endswith(".pyc'") for line in ours)


def test_isolated_mode_takes_no_code_from_the_environment(site, jobs, tmp_path):
    (tmp_path / "fsshim").mkdir()
    (tmp_path / "fsshim" / "__init__.py").write_text("print('planted')")
    for named in tmp_path, f"{site.path}/{os.path.relpath(tmp_path, site.path)}":
        assert jobs.python("-Ic", "pass", **site.user(site.pythons["debian"], FSSHIM_SITE=named)).stdout == ""


def test_a_running_job_keeps_its_release_through_an_upgrade_and_a_removal(own_site, log, jobs, tmp_path):
    site, python = own_site, own_site.pythons["debian"]
    code = f"""
        import os, subprocess, sys
        print("started")
        input()
        subprocess.run([sys.executable, "-c", {APPEND!r}, sys.argv[1]], check=True)
        subprocess.run(["fsshim", "--version"], check=True, stdout=subprocess.DEVNULL)
        file = open(sys.argv[1], "a")
        for _ in range(3):
            file.write("r")
            file.flush()
        print(*{{module.__file__.partition("/releases/")[2].split("/")[0]
                for name, module in sys.modules.items() if name.startswith("fsshim")}})
        os.kill(os.getpid(), 9)
    """
    first = Path(site.loaded["FSSHIM_SITE"]).name
    job = jobs.start(code, log.path / "log", **site.user(python, PYTHONPATH="."))
    job.expect("started")

    newer = tmp_path / "newer"
    for name in "fsshim", "sitecustomize":
        shutil.copytree(PROJECT / name, newer / name, ignore=shutil.ignore_patterns("__pycache__"))
    (newer / "fsshim" / "added.py").touch()
    assert site.command(cwd=newer).stdout == site.module_file.read_text(encoding="utf-8")
    site.loaded = module_load(site.module_file)
    upgraded = Path(jobs.run(ACTIVE_FROM, **site.user(python, PYTHONPATH=".")).stdout.strip())
    assert upgraded.with_name("added.py").exists()

    site.command("--remove")
    site.loaded = module_load(site.module_file)
    assert jobs.run(ACTIVE_FROM, **site.user(python)).stdout == "off\n"

    job.send()
    assert job.finish(check=False).stdout.split()[-1] == first
    assert eventually(lambda: os.listdir(log.backing) == ["log"] and contents(log.backing) == {"log": b"old+rrr"})

    site.command("--purge")
    assert not site.path.exists() and site.libraries() == site.libraries_before
    done = jobs.run(ACTIVE_FROM, **site.user(python))
    assert (done.stdout, done.stderr) == ("off\n", "")


def test_the_site_can_install_itself_elsewhere(site, jobs, tmp_path):
    command = [site.path / "bin" / "fsshim", "site-install", tmp_path / "second"]
    jobs.python(*command, **site.user(site.pythons["debian"]))
    assert os.readlink(tmp_path / "second" / "current") == os.readlink(site.path / "current")


def test_bad_input_changes_nothing(site, jobs, tmp_path):
    (tmp_path / "taken" / "releases").mkdir(parents=True)
    new = tmp_path / "new"
    for arguments, words in [
        ([new, "no-such-python"], "is not a program"),
        ([new, "/bin/true"], "not a working Python"),
        ([new, site.pythons["debian"]], "does not belong"),
        ([tmp_path / "a:b"], "colon"),
        ([tmp_path / "taken"], "in the way"),
        ([tmp_path / "taken", "--purge"], "holds no site install"),
        ([new, "--remove"], "holds no site install"),
        ([site.path, sys.executable, "--purge"], "only the folder"),
    ]:
        done = jobs.cli("site-install", *arguments, shim=False, check=False)
        assert (done.returncode, done.stdout) == (2, "") and words in done.stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "releases"]
    assert len(json.loads((site.path / "interpreters.json").read_text())) == 3

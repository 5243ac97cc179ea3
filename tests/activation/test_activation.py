"""Switching fsshim on and off, and being invisible on a healthy disk."""

import json
import textwrap

import pytest

from support.trees import contents

IN_MOUNT = "import os, sys; os.chdir(sys.argv[1])\n"
RENAME = "open('a', 'w').close(); os.rename('a', 'b')\n"
BOTH = pytest.mark.parametrize("python", ["current", "old"])


@pytest.mark.parametrize("value, is_on", [("1", True), (" TRUE ", True), ("On", True), ("no", False), ("", False)])
def test_the_variable_switches_it(value, is_on, jobs):
    code = "import sys; loaded = 'fsshim' in sys.modules; import fsshim; print(loaded, fsshim.status()['active'])"
    done = jobs.run(code, env={"FSSHIM": value})
    assert (done.stdout.split(), done.stderr) == ([str(is_on)] * 2, "")


@BOTH
def test_start_up_loads_nothing_heavy(python, jobs):
    def modules(shim):
        return set(jobs.python("-c", "import sys; print(*sys.modules)", shim=shim, python=python).stdout.split())

    added = {name for name in modules(True) - modules(False) if not name.startswith("fsshim")}
    assert added <= {"__future__", "atexit"}


@BOTH
@pytest.mark.parametrize("way", ["import fsshim.auto", "import fsshim; fsshim.install(); fsshim.install()"])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_late_install_reaches_earlier_imports_and_children(way, method, python, mount, jobs):
    m = mount("azureml", locks=38)
    code = f"""
        import multiprocessing, os, pathlib, sys
        from fcntl import LOCK_EX, flock
        from os import rename

        def work(name):
            with open(name, "w") as file:
                flock(file, LOCK_EX)
            rename(name, name + "2")
            pathlib.Path(name + "2").rename(name + "3")

        if __name__ == "__main__":
            {way}
            os.chdir(sys.argv[1])
            work("parent")
            child = multiprocessing.get_context({method!r}).Process(target=work, args=["child"])
            child.start()
            child.join()
    """
    jobs.run(code, m.path, shim=False, python=python)
    assert contents(m.backing) == {"parent3": b"", "child3": b""}


@BOTH
def test_uninstall_restores_everything(python, mount, jobs):
    m = mount("s3")
    code = """
        import builtins, fcntl, io, os, pathlib, subprocess, sys
        import fsshim, h5py, sqlite3
        os.chdir(sys.argv[1])
        def snapshot():
            owners = builtins, io, os, fcntl, subprocess, sqlite3, h5py.File, h5py._hl.files
            return [[id(value) for value in vars(o).values()] for o in owners], dict(os.environ), list(sys.meta_path)
        before = snapshot()
        fsshim.install(log="quiet", links="copy")
        from os import rename as kept
        assert snapshot() != before and fsshim.status()["settings"]["links"] == "copy"
        for row in "12":
            with open("log", "a") as log:
                log.write(row)
        fsshim.uninstall()
        fsshim.uninstall()
        assert snapshot() == before and not fsshim.status()["active"]
        assert open("log").read() == "12"
        try:
            kept("log", "moved")
        except OSError as error:
            print(error.errno)
    """
    done = jobs.run(code, m.path, shim=False, python=python)
    assert (done.stdout, done.stderr) == ("38\n", "")


@BOTH
def test_patched_functions_pass_for_the_originals(python, jobs):
    code = """
        import copy, fcntl, inspect, io, os, pickle, shutil
        for function in open, os.rename, os.stat, os.listdir, fcntl.flock:
            assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
            print(function.__name__, repr(function), inspect.signature(function), function.__doc__)
            assert type("Keeper", (), {"kept": function})().kept is function
        print(open is io.open, os.rename in os.supports_dir_fd, os.stat in os.supports_fd)
        print(shutil.rmtree.avoids_symlink_attacks, type(fcntl.__loader__), type(open(os.devnull, "wb", 0)))
    """
    assert jobs.run(code, python=python).stdout == jobs.run(code, python=python, shim=False).stdout


@pytest.mark.parametrize("profile", [None, "healthy"])
def test_a_healthy_filesystem_sees_no_change(profile, mount, jobs):
    code = """
        import fcntl, os, sys, threading
        os.chdir(sys.argv[1])
        before = os.listdir("/proc/self/fd")
        for mode in "w", "a+", "r+", "r":
            with open("file", mode + "b", 0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                print(type(file), os.fstat(file.fileno()).st_ino == os.stat("file").st_ino)
        os.replace("file", "renamed")
        os.unlink("renamed")
        print(os.listdir("/proc/self/fd") == before, len(os.listdir("/proc/self/task")))
    """
    folder = mount(profile).path if profile else jobs.cwd
    native, shimmed = (jobs.run(code, folder, shim=on) for on in (False, True))
    assert (shimmed.stdout, shimmed.stderr, contents(folder)) == (native.stdout, "", {})
    assert profile or contents(jobs.scratch) == {}


def test_a_patch_that_does_not_fit_is_skipped_and_reported(jobs):
    (jobs.cwd / "h5py.py").write_text("VERSION = 99")
    code = "import fsshim, h5py, json; print(json.dumps([h5py.VERSION, fsshim.status()['patches']]))"
    done = jobs.python("-c", code)
    version, patches = json.loads(done.stdout)
    assert version == 99 and patches["h5py"].startswith("skipped") and patches["open"] == "applied"
    assert done.stderr.count("\n") == 1 and "h5py" in done.stderr


@pytest.mark.parametrize("interruption", ["KeyboardInterrupt", "TimeoutError"])
@pytest.mark.parametrize("step", ["import fcntl", "import fsshim.auto"])
def test_an_interruption_of_a_patch_reaches_the_job(step, interruption, jobs):
    code = f"""
        import signal, sys
        def interrupt(*_):
            raise {interruption}
        def trace(frame, *_):
            if frame.f_code.co_name == "apply":
                signal.raise_signal(signal.SIGALRM)
        signal.signal(signal.SIGALRM, interrupt)
        sys.settrace(trace)
        try:
            {step}
        except {interruption}:
            print("arrived")
        {step}
        import fcntl, fsshim
        print(*(fsshim.status()["patches"][name] for name in ("open", "fcntl")))
    """
    done = jobs.run(code, shim="auto" not in step)
    assert (done.stdout, done.stderr) == ("arrived\napplied applied\n", "")


def test_a_patch_can_be_left_out(mount, jobs):
    m = mount("azureml")
    assert "Errno 30" in jobs.run(IN_MOUNT + RENAME, m.path, env={"FSSHIM_DISABLE": "H5py, OS"}, check=False).stderr


def test_assumptions_apply_below_their_path_only(jobs):
    for name in "out put", "out putter":
        (jobs.cwd / name).mkdir()
    code = """
        import os
        for folder in "out put", "out putter":
            os.chdir(folder)
            with open("a", "w") as held:
                inode = os.fstat(held.fileno()).st_ino
            keep = open("a")
            os.rename("a", "b")
            print(os.stat("b").st_ino == inode)
            os.chdir("..")
    """
    done = jobs.run(code, env={"FSSHIM_ASSUME": "~/out put/ = No-Rename, no_symlink", "HOME": jobs.cwd})
    assert done.stdout.split() == ["False", "True"] and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "name, value, accepted",
    [
        ("locks", "redis:/:hunter2@host", "auto, files"),
        ("locks", "redis://:hunter2/x@host:port", "auto, files"),
        ("links", "soft", "native or copy"),
        ("log", "loud", "quiet, warning or debug"),
        ("lease", "nan", "seconds"),
        ("assume", "/mnt=no-magic", "random-write"),
        ("disable", "numpy", "h5py"),
    ],
)
def test_a_bad_setting_is_named_and_never_stops_a_program(name, value, accepted, jobs):
    variable = f"FSSHIM_{name.upper()}"
    at_start = jobs.run("import fsshim; assert fsshim.status()['active']", env={variable: value})
    installing = jobs.run(
        "import fsshim, os; fsshim.install(**{os.environ['N']: os.environ['V']})",
        env={"N": name, "V": value},
        shim=False,
        check=False,
    )
    command = jobs.cli("probe", ".", env={variable: value}, shim=False, check=False)
    assert at_start.stderr.count("\n") == 1 and "ValueError" in installing.stderr and command.returncode == 2
    for done in at_start, installing, command:
        assert variable in done.stderr and accepted in done.stderr and "hunter2" not in done.stderr


def test_a_bad_switch_is_named_and_leaves_it_off(jobs):
    done = jobs.run("import fsshim; print(fsshim.status()['active'])", env={"FSSHIM": "maybe"})
    assert done.stdout == "False\n" and done.stderr.count("FSSHIM='maybe'") == 1


def test_a_bad_lock_setting_never_means_a_weaker_lock(mount, jobs):
    code = IN_MOUNT + "import fcntl; fcntl.flock(open('lock', 'w'), fcntl.LOCK_EX)"
    jobs.run(code, jobs.cwd, env={"FSSHIM_LOCKS": "reddis://host"})
    assert (
        "Errno 37" in jobs.run(code, mount("healthy").path, env={"FSSHIM_LOCKS": "reddis://host"}, check=False).stderr
    )


@BOTH
@pytest.mark.parametrize("used_before", [False, True])
def test_finalizers_at_shutdown_can_still_use_a_mount(used_before, python, mount, jobs):
    m = mount("nolocks-38" if used_before else "healthy")
    (m.backing / "temporary").touch()
    code = f"""
        import fcntl, os, sys
        class Cleaner:
            def __del__(self, os=os, fcntl=fcntl, path=sys.argv[1]):
                descriptor = os.open(path, os.O_RDWR)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                os.close(descriptor)
                os.unlink(path)
        if {used_before}:
            with open(sys.argv[1], "a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
        cleaner = Cleaner()
    """
    assert "Exception" not in jobs.run(code, m.path / "temporary", python=python).stderr
    assert contents(m.backing) == {}


def test_an_import_hook_that_looks_at_a_mount_does_not_meet_half_loaded_code(mount, jobs):
    m = mount("azureml")
    code = """
        import os, sys
        class Finder:
            def find_spec(self, name, *rest):
                os.path.exists(os.path.join(sys.argv[1], name))
        sys.meta_path.insert(0, Finder())
        os.chdir(sys.argv[1])
    """
    jobs.run(textwrap.dedent(code) + RENAME, m.path)
    assert contents(m.backing) == {"b": b""}

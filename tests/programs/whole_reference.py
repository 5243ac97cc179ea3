"""Uses everything in docs/reference.md, and prints the keys of the JSON that it met.

Usage: whole_reference.py MOUNT BACKING NO_LOCKS. The first mount is like S3, and the second has no locks.
Start it with fsshim off.
"""

import errno
import fcntl
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsshim

MOUNT, BACKING, NO_LOCKS = map(Path, sys.argv[1:])
COMMAND = os.path.join(os.path.dirname(sys.executable), "fsshim")
APPEND = f"with open({str(MOUNT / 'log')!r}, 'a') as log: log.write('row')"
CAPABILITIES = """flock fcntl flock-any-mode random-write update append overwrite truncate write-after-fsync read-back
    read-while-writing mmap rename replace rename-directory unlink hard-link symlink chmod utime xattr fsync
    directory-fsync""".split()
PATCHES = "open os fcntl processes h5py netcdf4 tables safetensors sqlite3 tensorflow".split()
seen = {}


def run(*command, status=0, **variables):
    done = subprocess.run(list(map(str, command)), env={**os.environ, **variables}, capture_output=True, text=True)
    assert status in (None, done.returncode), (command, variables, done)
    return done


def python(code, **options):
    return run(sys.executable, "-c", code, **options)


def appends(*command, **variables):
    (BACKING / "log").write_text("old")
    done = run(*(command or [sys.executable, "-c", APPEND]), status=None, **variables)
    assert (BACKING / "log").read_text() == ("old" if done.returncode else "oldrow"), done
    return not done.returncode


def raises(kind, action):
    try:
        action()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def ways_in():
    assert all(appends(FSSHIM=value) for value in ("1", "true", " Yes ", "ON"))
    assert not any(appends(FSSHIM=value) for value in ("0", "false", "no", "Off", ""))
    assert appends(COMMAND, "run", "--", sys.executable, "-c", APPEND)
    run(COMMAND, "run", "--", "sh", "-c", "exit 7", status=7)
    run(COMMAND, "run", "--", "sh", "-c", "kill -TERM $$", status=128 + 15)
    site = os.pathsep.join(filter(None, [run(COMMAND, "sitecustomize").stdout.strip(), os.environ.get("PYTHONPATH")]))
    assert appends(PYTHONPATH=site) and not appends(PYTHONPATH=site, FSSHIM="0")
    in_child = f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {APPEND!r}]))"
    assert appends(sys.executable, "-c", f"import fsshim.auto; {in_child}")
    assert not appends(sys.executable, "-c", f"import fsshim.auto\n{APPEND}", FSSHIM="0")
    assert appends(sys.executable, "-c", f"import fsshim; fsshim.install()\n{APPEND}", FSSHIM="0")


def variables():
    assert "fsshim" in python(APPEND, FSSHIM="1").stderr
    assert python(APPEND, FSSHIM="1", FSSHIM_LOG="Quiet").stderr == ""
    assert python(APPEND, FSSHIM="1", FSSHIM_LOG="debug").stderr
    assert not appends(FSSHIM="1", FSSHIM_DISABLE="open,os")
    assert python("pass", FSSHIM="1", FSSHIM_LEASE="soon").stderr.count("FSSHIM_LEASE") == 1
    run(COMMAND, "doctor", MOUNT, status=2, FSSHIM_LEASE="0.5")
    lock = f"import fcntl; fcntl.flock(open({str(NO_LOCKS / 'lock')!r}, 'w'), fcntl.LOCK_EX)"
    for mode in "auto", "files", "local", "off":
        python(lock, FSSHIM="1", FSSHIM_LOCKS=mode, FSSHIM_LEASE="5")
    assert f"[Errno {errno.ENOLCK}]" in python(lock, FSSHIM="1", FSSHIM_LOCKS="flies", status=1).stderr

    where = f"import fsshim\nwith fsshim.stage({str(MOUNT / 'new')!r}) as local: print(local)"
    scratch = os.environ["FSSHIM_SCRATCH"]
    assert python(where, HOME=scratch, FSSHIM_SCRATCH="~/").stdout.startswith(f"{scratch}/fsshim-{os.geteuid()}/")
    assert python(where, FSSHIM_SCRATCH="", SLURM_TMPDIR=scratch).stdout.startswith(f"{scratch}/fsshim-")
    passed_over = python(where, FSSHIM_SCRATCH=str(MOUNT), TMPDIR=scratch)
    assert passed_over.stdout.startswith(f"{scratch}/fsshim-") and "FSSHIM_SCRATCH" in passed_over.stderr

    assume = f"{NO_LOCKS}=" + ",".join(f"no-{name}" for name in CAPABILITIES) + f";{MOUNT}=flock"
    assumed = json.loads(run(COMMAND, "probe", NO_LOCKS, "--json", FSSHIM_ASSUME=assume).stdout)["capabilities"]
    assert [assumed[name]["supported"] for name in CAPABILITIES] == [False] * len(CAPABILITIES)


def commands():
    seen["probe"] = json.loads(run(sys.executable, "-m", "fsshim", "probe", MOUNT, "--json").stdout)
    assert seen["probe"]["capabilities"]["rename"]["supported"] is False
    assert seen["probe"]["capabilities"]["unlink"]["supported"] is True
    assert set(run(COMMAND, "probe", MOUNT).stdout.split()) >= {*CAPABILITIES, "yes", "no"}
    seen["doctor"] = json.loads(run(COMMAND, "doctor", MOUNT, NO_LOCKS, "--json", status=1).stdout)
    assert not seen["doctor"]["ok"] and "rename" in seen["doctor"]["mounts"][0]["lacks"]
    run(COMMAND, "doctor", MOUNT, FSSHIM="1")
    run(COMMAND, "doctor", FSSHIM="1", HOME=os.getcwd())
    for arguments in [], [MOUNT], [MOUNT, "--dry-run"]:
        run(COMMAND, "recover", *arguments)
    with ThreadPoolExecutor() as pool:  # two processes on one host show nothing about other hosts
        for done in pool.map(lambda _: run(COMMAND, "verify-locks", NO_LOCKS, status=2, WORLD_SIZE="2"), range(2)):
            assert "no overlap" in done.stdout
    for arguments in ["no-such-command"], ["probe"], ["run"], ["verify-locks", "missing"]:
        run(COMMAND, *arguments, status=2)


def installing():
    before = open, os.rename, fcntl.flock, dict(os.environ)
    assert not fsshim.status()["active"]
    raises(ValueError, lambda: fsshim.install(locks="flies"))
    fsshim.install(locks="files", lease=5, log="warning", assume={str(NO_LOCKS): ["no-rename"]})
    raises(OSError, lambda: os.symlink("log", MOUNT / "link"))
    fsshim.install(links="copy", scratch=os.environ["FSSHIM_SCRATCH"], disable="tensorflow")
    os.symlink("log", MOUNT / "link")
    assert (BACKING / "link").read_bytes() == (BACKING / "log").read_bytes()
    for row in "abc":
        with open(MOUNT / "rows", "a") as log:
            log.write(row)
    status = seen["status"] = fsshim.status()
    assert status["active"] and status["settings"]["links"] == "copy" and set(status["patches"]) >= set(PATCHES)
    assert [status["patches"][name] for name in ("open", "h5py", "tensorflow")] == ["applied", "waiting", "off"]
    assert str(MOUNT) in [fallback["mount"] for fallback in status["fallbacks"]]
    assert fsshim.probe(MOUNT).keys() == seen["probe"].keys()
    fsshim.uninstall()
    assert (BACKING / "rows").read_text() == "abc"
    assert (open, os.rename, fcntl.flock, dict(os.environ)) == before


def staging():
    (BACKING / "tree").mkdir()
    for name in "db", "db.index", "db-wal", "other", "tree/leaf":
        (BACKING / name).write_text(name)
    with fsshim.stage(MOUNT / "db") as local:
        assert [Path(local + end).read_text() for end in ("", ".index", "-wal")] == ["db", "db.index", "db-wal"]
        raises(BlockingIOError, lambda: fsshim.stage(MOUNT / "db").__enter__())
        Path(local).write_text("changed")
        Path(f"{local}.new").write_text("new")
        os.unlink(f"{local}-wal")
    assert {path.name: path.read_text() for path in BACKING.glob("db*")} == {
        "db": "changed",
        "db.index": "db.index",
        "db.new": "new",
    }
    with fsshim.stage(str(MOUNT / "tree")) as local:
        Path(local, "leaf").rename(Path(local, "moved"))
    assert os.listdir(BACKING / "tree") == ["moved"]

    def stage_db(write, error=None):
        with fsshim.stage(MOUNT / "db") as local:
            Path(local).with_name(write).write_text("ours")
            if error:
                raise error

    raises(KeyError, lambda: stage_db("db", KeyError))
    assert raises(OSError, lambda: stage_db("other")).errno == errno.ESTALE
    assert [(BACKING / name).read_text() for name in ("db", "other")] == ["changed", "other"]
    with fsshim.stage(os.path.abspath("local")) as local:
        assert local == os.path.abspath("local")


def keys(value, above=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, above)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in (f"{above}/{name}", *keys(item, f"{above}/{name}"))}


for part in ways_in, variables, commands, installing, staging:
    part()
print(json.dumps({"file": fsshim.__file__, "keys": sorted(keys(seen))}))

"""Libraries and programs that have no patch work under the supervisor, and leave their results in the store."""

import json
import os
import subprocess

import pytest

from support import supervised
from support.supervised import MOUNTS, PROGRAMS
from support.trees import contents, copies_in

LIBRARIES = PROGRAMS / "native_libraries.py"

TOOLS = """
    export GIT_CONFIG_GLOBAL=/dev/null
    git="git -c user.name=A -c user.email=a@example.org"
    mkdir repository; cd repository; git init -q
    echo one > file; git add .; $git commit -qm one
    sed -i s/one/two/ file; $git commit -qam two
    cd ..

    for row in 1 2 3; do echo $row >> log; done
    mkdir -p tree/below; seq 1000 > tree/below/numbers
    tar cf tree.tar tree; mkdir unpacked; tar xf tree.tar -C unpacked
    cp -p log copied; mv copied moved; mv tree renamed
    rsync -r renamed/ synced/; rm -r renamed
    truncate -s 2 moved; printf X | dd of=moved bs=1 seek=1 conv=notrunc status=none
    sqlite3 rows.db 'create table t (n); insert into t values (1)'
    sqlite3 rows.db 'pragma journal_mode=wal; insert into t values (2)' > /dev/null
    echo 'int main() { return 7; }' > seven.c; gcc -c seven.c; gcc -o seven seven.o
    flock lock sh -c 'ls -A > listing'
"""

COMPILE = """
    import os, sys, torch
    from torch._inductor.utils import clear_caches
    for folder in sys.argv[1:]:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        torch.compiler.reset(), clear_caches()
        assert torch.compile(lambda x: x * 2 + 1)(torch.arange(3.0)).tolist() == [1, 3, 5]
"""


def failures(done):
    return json.loads(done.stdout.splitlines()[-1])


def test_libraries(mount, jobs):
    # All in one job, as importing takes longer than the work.
    mounts = [mount(profile) for profile in MOUNTS]
    options = {"python": "native", "env": {"FSSHIM_LINKS": "copy"}}
    done = supervised.run(jobs, "python", LIBRARIES, "write", *[m.path for m in mounts], **options)
    assert not failures(done), "\n".join(map("\n".join, failures(done).items())) + done.stderr
    assert copies_in(jobs.scratch) == []
    assert not [name for m in mounts for name in contents(m.backing) if ".fsshim" in name]
    assert failures(jobs.python(LIBRARIES, "check", *[m.backing for m in mounts], shim=False, python="native")) == {}


@pytest.mark.parametrize("python", [["python"], supervised.UNPATCHED])
def test_lmdb_where_shared_mappings_are_refused(python, mount, jobs):
    code = """
        import lmdb
        for key in (b"a", b"b"):
            with lmdb.open("db") as store, store.begin(write=True) as transaction:
                transaction.put(key, key)
        for options in ({"readonly": True, "lock": False}, {"readonly": True}, {}):
            with lmdb.open("db", **options) as store, store.begin() as transaction:
                print(len(list(transaction.cursor())))
    """
    for profile in ("databricks", "direct-io"):
        m = mount(profile)
        assert supervised.run(jobs, *python, jobs.script(code), cwd=m.path, python="native").stdout == "2\n2\n2\n"
    reading = "import lmdb; print(lmdb.open('db', readonly=True, lock=False).stat()['entries'])"
    data_set = mount("databricks", backing=m.backing, read_only=True)
    assert supervised.run(jobs, *python, "-c", reading, cwd=data_set.path, python="native").stdout == "2\n"


def test_libraries_fail_without_the_supervisor(mount, jobs):
    done = jobs.python(LIBRARIES, "write", mount("s3").path, python="native", env={"FSSHIM_LINKS": "copy"})
    assert len(failures(done)) == 6


@pytest.mark.parametrize("profile", ["s3", *MOUNTS[1:]])
def test_command_line_tools(profile, mount, jobs):
    supervised.require("git", "rsync", "sqlite3", "gcc")
    m = mount(profile)
    assert subprocess.run(["sh", "-ec", TOOLS], cwd=mount(profile).path, capture_output=True).returncode
    done = supervised.shell(jobs, TOOLS, cwd=m.path)

    def output(*command):
        return subprocess.run(command, cwd=m.backing, check=True, capture_output=True, text=True).stdout

    stored = contents(m.backing)
    assert [line for line in done.stderr.splitlines() if not line.startswith(("fsshim: ", "hint:"))] == []
    assert output("git", "-C", "repository", "show", "HEAD~:file", "HEAD:file") == "one\ntwo\n"
    assert output("git", "-C", "repository", "fsck", "--strict") == ""
    assert len(stored["repository/.git/logs/HEAD"].splitlines()) == 2
    assert (stored["log"], stored["moved"], stored["repository/file"]) == (b"1\n2\n3\n", b"1X", b"two\n")
    assert stored["unpacked/tree/below/numbers"] == stored["synced/below/numbers"] == output("seq", "1000").encode()
    assert output("sqlite3", "rows.db", "select sum(n) from t") == "3\n"
    os.chmod(m.backing / "seven", 0o755)
    assert subprocess.run(m.backing / "seven").returncode == 7
    assert sorted(stored["listing"].decode().split()) == sorted(os.listdir(m.backing))
    assert "renamed" not in stored and copies_in(jobs.scratch) == []


@pytest.mark.parametrize("profile", MOUNTS)
def test_a_statically_linked_program(profile, mount, jobs, tmp_path):
    client, m = supervised.static_client(tmp_path), mount(profile)
    for name, data in (("updated", b"o" * 5000), ("replaced", b"old"), ("counted", b"       0")):
        (m.backing / name).write_bytes(data)
    script = f"{client} update updated; {client} replace replaced 3000; {client} count counted posix 2"
    supervised.shell(jobs, script, cwd=m.path)
    assert contents(m.backing) == {"updated": b"N" * 5000, "replaced": b"N" * 3000, "counted": b"       2"}


@pytest.mark.timeout(900)
def test_torch_compile_with_its_cache_on_the_mount(mount, jobs):
    supervised.require("g++")
    # Each mount takes a compiler run or more, so the rest are on request.
    mounts = [mount(profile) for profile in (MOUNTS if os.environ.get("WHOLE_SUITES") else ["s3"])]
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0", "TMPDIR": jobs.cwd}
    env["ATEN_CPU_CAPABILITY"] = "default"
    supervised.run(jobs, "python", jobs.script(COMPILE), *[m.path for m in mounts], env=env, timeout=880)
    for m in mounts:
        built = list(m.backing.rglob("*.main.so"))
        assert built and all(path.read_bytes().startswith(b"\x7fELF") for path in built)


def test_tensorflow_keeps_its_routing(mount, jobs):
    m = mount("s3")
    code = """
        import tensorflow as tf
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(7)), "saved", max_to_keep=1)
        manager.save(), manager.save()
        print(tf.train.load_variable(manager.latest_checkpoint, "v/.ATTRIBUTES/VARIABLE_VALUE"))
    """
    assert supervised.run(jobs, "python", jobs.script(code), cwd=m.path).stdout == "7\n"
    assert sorted(os.listdir(m.backing / "saved")) == ["checkpoint", "ckpt-2.data-00000-of-00001", "ckpt-2.index"]
    assert copies_in(jobs.scratch) == []

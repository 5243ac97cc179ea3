"""The job owns its process: its threads, children, user, descriptors, stderr and modules."""

import pytest

from support.circumstances import AS_A_USER, NOBODY, open_to_all
from support.trees import contents
from support.waiting import eventually


@pytest.fixture
def s3(mount):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    return m


@pytest.mark.parametrize("profile, mode", [("healthy", "w"), ("healthy", "a+"), ("s3", "a+")])
def test_greenlets_write_side_by_side(mount, jobs, profile, mode):
    m = mount(profile)
    code = """
        from gevent import monkey

        monkey.patch_all()
        import os, sys
        import gevent

        def write(name):
            with open(f"{name}.new", sys.argv[1]) as file:
                gevent.sleep(0.01)
                file.write(name)
            os.replace(f"{name}.new", name)

        gevent.joinall([gevent.spawn(write, name) for name in "ab"], raise_error=True)
    """
    jobs.run(code, mode, cwd=m.path, python="extras", timeout=40)
    assert contents(m.backing) == {"a": b"a", "b": b"b"}


def test_a_staged_append_gives_the_job_no_child(s3, jobs):
    code = """
        import os, signal

        signals = []
        signal.signal(signal.SIGCHLD, lambda *_: signals.append("SIGCHLD"))
        with open("log", "a") as log:
            print("new", file=log, flush=True)
            input()
            try:
                print(os.waitpid(-1, os.WNOHANG))
            except ChildProcessError:
                print("no child")
        input()
        print(signals)
    """
    job = jobs.start(code, cwd=s3.path)
    assert eventually(lambda: contents(s3.backing).get("log") == b"old\nnew\n")
    job.send()
    assert job.expect() == "no child"
    assert eventually(lambda: not jobs.keepers())
    job.send()
    assert job.expect() == "[]"
    job.finish()


@pytest.mark.parametrize("mode", ["a", "a+", "w"])
def test_a_log_stays_writable_after_setuid(mode):
    code = """
        import os, sys

        log = open("log", sys.argv[1])
        print("as root", file=log, flush=True)
        os.setgid(int(sys.argv[2]))
        os.setuid(int(sys.argv[2]))
        print("as nobody", file=log)
        log.close()
    """
    with open_to_all("s3") as (m, jobs):
        jobs.run(code, mode, NOBODY, cwd=m.path)
        eventually(lambda: contents(m.backing) == {"log": b"as root\nas nobody\n"})
        assert contents(m.backing) == {"log": b"as root\nas nobody\n"}


@pytest.mark.parametrize("umask", ["177", "077"])
def test_a_strict_umask_does_not_lock_a_user_out(mount, jobs, umask):
    # A mount that keeps the modes that it is given also lets them be changed.
    m = mount("sequential", permissions=True, chmod=None, locks=38)
    code = """
        import fcntl, os, sqlite3, sys

        os.umask(int(sys.argv[1], 8))
        for mode in "a", "a", "r+":
            with open("file", mode) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(mode * 2)
        os.rename("file", "moved")
        sqlite3.connect("db").executescript("CREATE TABLE t (x)").connection.close()
        print(oct(os.umask(0)))
    """
    assert int(jobs.run(code, umask, cwd=m.path, prefix=AS_A_USER).stdout, 8) == int(umask, 8)
    assert sorted(contents(m.backing)) == ["db", "moved"]
    assert (m.backing / "moved").read_text() == "r+r+"


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_mapping_is_stored_though_the_job_closes_every_descriptor(s3, jobs, when):
    (s3.backing / "data").write_text("old data")
    code = """
        import mmap, os, sys

        with open("log", "a") as log:
            log.write("new\\n")
        if sys.argv[1] == "before":
            os.closerange(3, 4096)
        with open("data", "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0)
        if sys.argv[1] == "after":
            os.closerange(3, 4096)
        # These take the numbers that were closed.
        own = [open(f"{sys.argv[2]}/{number}", "w") for number in range(10)]
        with open("log", "a") as log:
            log.write("newer\\n")
        mapping[:3] = b"new"
        mapping.flush()
        for file in own:
            file.write("mine")
            file.close()
    """
    jobs.run(code, when, jobs.cwd, cwd=s3.path)
    assert contents(s3.backing) == {"data": b"new data", "log": b"old\nnew\nnewer\n"}
    assert contents(jobs.cwd) == dict.fromkeys("0123456789", b"mine")


@pytest.mark.parametrize("closer", ["the job", "its shell"])
@pytest.mark.parametrize("place", ["disk", "mount"])
def test_a_notice_does_not_land_in_a_file_that_took_descriptor_2(s3, jobs, closer, place):
    code = """
        import os, sys

        if sys.stderr:
            os.close(2)
        with open(sys.argv[1], "w") as data:
            with open("log", "a") as log:
                log.write("new\\n")
            os.rename("log", "moved")
            data.write("data")
    """
    prefix = ["sh", "-c", 'exec "$@" 2>&-', "sh"] if closer == "its shell" else []
    seen, stored = (jobs.cwd, jobs.cwd) if place == "disk" else (s3.path, s3.backing)
    jobs.run(code, seen / "data", cwd=s3.path, prefix=prefix)
    assert (stored / "data").read_text() == "data"
    assert (s3.backing / "moved").read_text() == "old\nnew\n"


def test_stderr_may_be_a_tee_that_locks_and_appends_to_the_mount(s3, jobs):
    code = """
        import os, sys, threading

        class Tee:
            lock = threading.Lock()

            def write(self, text):
                with self.lock, open("log", "a") as log:
                    log.write(text)
                return sys.__stderr__.write(text)

            def flush(self):
                pass

        sys.stderr = Tee()
        sys.stderr.write("new\\n")
        open("a", "w").close()
        os.rename("a", "b")
    """
    jobs.run(code, cwd=s3.path, timeout=40)
    rows = (s3.backing / "log").read_text().splitlines()
    assert [row for row in rows if not row.startswith("fsshim")] == ["old", "new"]


@pytest.mark.parametrize(
    "names",
    ["os.path.join", "os.path.exists os.path.abspath os.path.dirname os.path.realpath", "os.getcwd time.sleep os.stat"],
)
def test_the_standard_library_may_be_mocked(s3, jobs, names):
    code = """
        import contextlib, os, sys
        from unittest import mock

        with contextlib.ExitStack() as stack:
            mocks = [stack.enter_context(mock.patch(name)) for name in sys.argv[1:]]
            with open("log", "a") as log:
                log.write("new\\n")
            os.rename("log", "moved")
        print([call for mocked in mocks for call in mocked.call_args_list])
    """
    assert jobs.run(code, *names.split(), cwd=s3.path, timeout=40).stdout == "[]\n"
    assert contents(s3.backing) == {"moved": b"old\nnew\n"}


def test_a_warning_from_open_names_the_callers_line(s3, jobs):
    script = jobs.script("""
        import sys, warnings

        for folder in sys.argv[1:]:
            for mode, buffering in ("wb", 1), ("ab", 1), ("r+b", 1), ("rb", 1), ("w", -1), ("a", -1), ("r", -1):
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    open(f"{folder}/log", mode, buffering).close()
                print(mode, [(each.category.__name__, each.filename, each.lineno) for each in caught])
    """)
    command = ["-X", "warn_default_encoding", script, jobs.cwd]
    plain = jobs.python(*command, jobs.cwd, shim=False).stdout
    assert "RuntimeWarning" in plain
    assert jobs.python(*command, s3.path).stdout == plain


def test_a_child_that_is_given_a_fifo_can_write_all_of_it(mount, jobs):
    m = mount("healthy")
    code = """
        import os, subprocess

        os.mkfifo("fifo")
        reader = subprocess.Popen("exec 3<fifo; read _; wc -c <&3", shell=True, stdin=subprocess.PIPE)
        with open("fifo", "wb") as fifo:
            command = "read _; head -c 1000000 /dev/zero"
            writer = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=fifo)
            duplicate = os.dup(fifo.fileno())
        assert os.get_blocking(duplicate)
        os.close(duplicate)
        writer.stdin.close()
        reader.communicate()
        assert writer.wait() == 0
    """
    assert jobs.run(code, cwd=m.path).stdout == "1000000\n"


WRAPPERS = {
    "global": """
        real = builtins.open
        builtins.open = lambda name, *rest: (print("opening", name), real(name, *rest))[1]
    """,
    "closure": """
        def wrap(real):
            return lambda name, *rest: (print("opening", name), real(name, *rest))[1]
        builtins.open = wrap(builtins.open)
    """,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_that_the_job_put_on_open_still_runs(s3, jobs, wrapper):
    code = f"""
        import builtins
        {WRAPPERS[wrapper]}
        import fsshim.auto

        with open("log", "a") as log:
            log.write("new\\n")
    """
    assert jobs.run(code, cwd=s3.path, shim=False).stdout == "opening log\n"
    assert contents(s3.backing) == {"log": b"old\nnew\n"}


def test_a_job_that_only_runs_a_child_imports_nothing_at_exit(s3, jobs):
    code = """
        import os, sys

        os.system("true")
        sys.addaudithook(lambda event, details: event == "import" and print(details[0]))
    """
    assert jobs.run(code).stdout == ""

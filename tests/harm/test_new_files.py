"""A new file that is written in order is an upload, which the kernel completes however the job ends."""

import errno
import os

import pytest

from support.trees import contents, copies_in
from support.waiting import eventually

# When its first process exits, the kernel kills the rest.
CONTAINER = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
WRITERS = """
    import fcntl, logging, os, signal, subprocess, sys, tempfile, time

    def through_file(name, mode, *first):
        file = open(name, mode)
        for call in first:
            call(file)
        return lambda row: (file.write(row.encode() if "b" in mode else row), file.flush())

    def through_descriptor(name, flags):
        descriptor = os.open(name, flags | os.O_CREAT)
        return lambda row: os.write(descriptor, row.encode())

    def through_logging(name):
        logging.basicConfig(filename=name, format="%(message)s")
        return lambda row: logging.error(row.strip())

    writers = [
        *(through_file(mode, mode) for mode in ("a", "a+", "a+b", "w", "w+", "w+b", "x", "x+")),
        through_file("lent a+", "a+", lambda file: file.fileno()),
        through_file("lent w+", "w+", lambda file: file.fileno()),
        through_file("locked", "a", lambda file: fcntl.flock(file, fcntl.LOCK_EX)),
        through_descriptor("O_APPEND", os.O_WRONLY | os.O_APPEND),
        through_descriptor("O_RDWR", os.O_RDWR),
        through_descriptor("both", os.O_RDWR | os.O_APPEND),
        through_logging("logging"),
    ]

    def write(row):
        for writer in writers:
            writer(f"{row}\\n")

    write("first")
"""
NAMES = "a,a+,a+b,w,w+,w+b,x,x+,lent a+,lent w+,locked,O_APPEND,O_RDWR,both,logging".split(",")
ENDINGS = {
    "exec": """
    write("second")
    os.execlp("true", "true")
    """,
    "exit before a child": """
    done, tell = os.pipe()
    if not os.fork():
        write("second")
        os.write(tell, b".")
        time.sleep(60)
    os.read(done, 1)
    """,
    "SIGKILL after a program": """
    subprocess.run(["true"])
    write("second")
    os.kill(os.getpid(), signal.SIGKILL)
    """,
    "SIGTERM": """
    write("second")
    os.kill(os.getpid(), signal.SIGTERM)
    """,
}


def stored(m):
    return {name: data for name, data in contents(m.backing).items() if not name.startswith(".fsshim")}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("profile", ["s3", "databricks"])
def test_flushed_rows_outlive_the_whole_job(mount, jobs, profile, ending):
    # The first process of a container takes no signal, so there the job is a shell's child.
    prefix = [*CONTAINER, "sh", "-c", '"$@"; true', "sh"] if "SIG" in ending else CONTAINER
    for shim in False, True:
        m = mount(profile)
        jobs.run(WRITERS + ENDINGS[ending], cwd=m.path, shim=shim, prefix=prefix)
        assert stored(m) == dict.fromkeys(NAMES, b"first\nsecond\n")
    assert copies_in(jobs.scratch) == []


def test_a_program_that_logs_keeps_its_rows_when_the_job_ends(mount, jobs):
    m = mount("s3")
    code = """
        import subprocess

        log = open("log", "a")
        print("parent", file=log, flush=True)
        child = subprocess.Popen("echo child; echo >&2; sleep 60", shell=True, stdout=log, stderr=subprocess.PIPE)
        child.stderr.readline()
    """
    jobs.run(code, cwd=m.path, prefix=CONTAINER)
    assert stored(m) == {"log": b"parent\nchild\n"}


@pytest.mark.parametrize("mode", ["w+", "w+b", "a+"])
@pytest.mark.parametrize("profile", ["s3", "hdfs-defaults"])
def test_a_new_file_is_one_programs_output_and_the_next_ones_input(mount, jobs, profile, mode):
    m = mount(profile)
    code = """
        import subprocess, sys

        with open("file", sys.argv[1]) as file:
            subprocess.run(["echo", "row"], stdout=file, check=True)
            file.seek(0)
            subprocess.run(["cat"], stdin=file, check=True)
    """
    assert jobs.run(code, mode, cwd=m.path).stdout == "row\n"
    assert stored(m) == {"file": b"row\n"}


def test_a_program_goes_on_writing_a_log_that_its_parent_has_closed(mount, jobs):
    m = mount("s3")
    code = """
        import subprocess

        for mode in "a", "a+", "w+":
            with open(mode, mode) as log:
                print("heading", file=log, flush=True)
                child = subprocess.Popen("read _; echo child", shell=True, stdin=subprocess.PIPE, stdout=log)
            assert log.closed
            child.communicate()
            assert child.returncode == 0
        print(*open("a").read().split())
        input()
    """
    job = jobs.start(code, cwd=m.path)
    job.expect("heading child")
    assert eventually(lambda: stored(m) == dict.fromkeys(["a", "a+", "w+"], b"heading\nchild\n"))
    job.send()
    job.finish()


# What is done between two rows, none of which the mount takes.
INTERRUPTIONS = {
    "read": "assert open(name).read() == 'first\\n'",
    "read back": "log.seek(0); assert log.read() == 'first\\n'",
    "pread": "assert os.pread(log.fileno(), 9, 0) == b'first\\n'",
    "map": "assert mmap.mmap(log.fileno(), 0, access=mmap.ACCESS_READ)[:] == b'first\\n'",
    "fsync": "os.fsync(log.fileno())",
    "lock": "fcntl.flock(log, fcntl.LOCK_EX); fcntl.flock(log, fcntl.LOCK_UN)",
    "close a duplicate": "os.close(os.dup(log.fileno()))",
    "open again": "open(name, 'a').close()",
    "another process reads": "python(f'assert open({name!r}).read().split() == [\"first\"]')",
    "another process appends": "python(f'open({name!r}, \"a\").close()')",
    "another process renames": 'python(f\'import os; os.rename({name!r}, "t"); os.rename("t", {name!r})\')',
    "a fork syncs": "os.wait() if os.fork() else (os.fsync(log), os._exit(0))",
    "cat": "assert subprocess.check_output(['cat', name]) == b'first\\n'",
    "shell": "assert os.system('grep -q first <./shell') == 0",
    "a program runs": "subprocess.run(['true'], stdout=log)",
}


@pytest.mark.parametrize("profile, options", [("s3", {}), ("s3", {"out_of_view": True}), ("rclone", {})])
def test_a_new_log_goes_on_after_a_call_that_the_mount_cannot_take(mount, jobs, profile, options):
    m = mount(profile, **options)
    code = f"""
        import fcntl, mmap, os, subprocess, sys

        def python(code):
            subprocess.run([sys.executable, "-c", code], check=True)

        for name, interruption in {INTERRUPTIONS!r}.items():
            with open(name, "a+") as log:
                print("first", file=log, flush=True)
                exec(interruption)
                print("second", file=log, flush=True)
    """
    jobs.run(code, cwd=m.path)
    assert stored(m) == dict.fromkeys(INTERRUPTIONS, b"first\nsecond\n")


@pytest.mark.parametrize("flags", ["os.O_RDWR", "os.O_RDWR | os.O_APPEND"])
def test_a_bare_descriptor_can_still_do_anything(mount, jobs, flags):
    m = mount("s3")
    code = f"""
        import mmap, os

        for number, call in enumerate([
            "os.read(file, 9)", "os.pread(file, 9, 1)", "os.lseek(file, 1, 0), os.read(file, 2)", "os.fsync(file)",
            "os.readv(file, [bytearray(2)])", "os.pwrite(file, b'X', 1)", "os.ftruncate(file, 2)",
            "os.posix_fallocate(file, 0, 9)", "mmap.mmap(file, 0).write(b'M')",
        ]):
            file = os.open(str(number), {flags} | os.O_CREAT)
            print(os.read(file, 1), os.write(file, b"first"), eval(call), os.write(file, b"second"))
            os.close(file)
    """
    assert jobs.run(code, cwd=m.path).stdout == jobs.run(code, shim=False).stdout
    assert stored(m) == contents(jobs.cwd)


def test_logs_need_no_right_to_overwrite(mount, jobs):
    m = mount("s3-no-flags")
    code = """
        import fcntl

        with open("read first", "a+") as log:
            log.seek(0)
            log.write(log.read() + "row")
        with open("locked", "a") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            log.write("row")
    """
    jobs.run(code, cwd=m.path)
    assert stored(m) == {"read first": b"row", "locked": b"row"}


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
def test_workers_follow_a_log_that_their_parent_has_moved_or_closed(mount, jobs, profile):
    m = mount(profile)
    code = """
        import os

        for name, step in ("moved", "log.seek(0); log.read()"), ("closed", "log.close()"):
            log = open(name, "a+")
            print("parent", file=log, flush=True)
            wait, go = os.pipe()
            if not os.fork():
                os.read(wait, 1)
                print("worker", file=log)
                log.close()
                os._exit(0)
            exec(step)
            log.close()
            os.write(go, b".")
            assert os.wait()[1] == 0
    """
    jobs.run(code, cwd=m.path)
    assert stored(m) == dict.fromkeys(["moved", "closed"], b"parent\nworker\n")


@pytest.mark.parametrize("profile", ["hdfs", "hdfs-defaults"])
def test_workers_append_through_their_parents_file_with_no_copy(mount, jobs, profile):
    m = mount(profile)
    code = """
        import fcntl, os

        for mode in "a", "a+", "a+b", "w+", "w+b":
            with open(mode, mode, 1 - ("b" in mode)) as log:
                for _ in range(3):
                    if not os.fork():
                        for _ in range(3):
                            fcntl.flock(log.fileno(), fcntl.LOCK_EX)
                            log.write(b"row\\n" if "b" in mode else "row\\n")
                            os.fsync(log)
                            fcntl.flock(log, fcntl.LOCK_UN)
                        os._exit(0)
                assert [os.wait()[1] for _ in range(3)] == [0] * 3
    """
    assert "written locally" not in jobs.run(code, cwd=m.path).stderr
    assert stored(m) == dict.fromkeys(["a", "a+", "a+b", "w+", "w+b"], b"row\n" * 9)


def test_rows_arrive_after_another_process_has_truncated_the_log(mount, jobs):
    m = mount("hdfs")
    code = """
        import subprocess, sys

        with open("log", "a", 1) as log:
            print("early", file=log)
            subprocess.run([sys.executable, "-c", "import os; os.truncate('log', 0)"], check=True)
            print("late", file=log)
    """
    jobs.run(code, cwd=m.path)
    assert stored(m) == {"log": b"late\n"}


@pytest.mark.parametrize("profile", ["s3", "s3-1.21"])
def test_an_empty_file_can_be_opened_again_at_once(mount, jobs, profile):
    m = mount(profile, release_delay=0.2)
    code = """
        for mode in "a", "w", "r+", "r":
            open(mode, "w").close()
            with open(mode, mode) as file:
                file.read() if mode == "r" else file.write("row")
    """
    assert jobs.run(code, cwd=mount(profile).path, shim=False, check=False).returncode == 1
    jobs.run(code, cwd=m.path)
    assert stored(m) == {"a": b"row", "w": b"row", "r+": b"row", "r": b""}


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
def test_the_kernel_copies_between_new_files(mount, jobs, profile):
    m = mount(profile)
    code = """
        import os

        def splice(source, target):
            reading, writing = os.pipe()
            return os.splice(reading, target, os.splice(source, writing, 4, 0))

        with open("source", "w+b", 0) as source:
            source.write(b"data")
            for name, copy in {
                "range": lambda source, target: os.copy_file_range(source, target, 4, 0),
                "send": lambda source, target: os.sendfile(target, source, 0, 4),
                "splice": splice,
            }.items():
                for mode in "wb", "w+b":
                    with open(name + mode, mode) as target:
                        assert copy(source.fileno(), target.fileno()) == 4
        with open("source", "rb") as source, open("closed", "w+b") as target:
            assert os.copy_file_range(source.fileno(), target.fileno(), 4) == 4
    """
    jobs.run(code, cwd=m.path)
    assert len(stored(m)) == 8 and set(stored(m).values()) == {b"data"}


def test_a_file_that_cannot_be_updated_can_still_be_read_through_a_read_write_open(mount, jobs):
    m = mount("s3-no-flags")
    (m.backing / "file").write_text("old")
    code = "for mode in 'r+', 'a+': file = open('file', mode); file.seek(0); print(file.read())"
    assert jobs.run(code, cwd=m.path).stdout == jobs.run(code, cwd=m.path, shim=False).stdout == "old\nold\n"


def test_a_log_stays_an_upload_through_other_processes_calls_that_the_mount_answers(mount, jobs):
    m = mount("databricks")
    code = """
        import subprocess, sys

        with open("log", "a") as log:
            for call in "open('log', 'x')", "open('log').read()", "import os; os.rename('log', 'moved')":
                print("row", file=log, flush=True)
                subprocess.run([sys.executable, "-c", call])
            print("row", file=log)
    """
    done = jobs.run(code, cwd=m.path)
    assert "FileExistsError" in done.stderr and "written locally" not in done.stderr
    assert stored(m) == {"moved": b"row\n" * 4}


def test_two_writers_stay_on_a_mount_that_takes_their_writes(mount, jobs):
    m = mount("hdfs")
    (m.backing / "log").write_text("old")
    code = "log = open('log', 'ab', 0); open('log', 'wb', 0).write(b'one'); log.write(b'two')"
    assert "written locally" not in jobs.run(code, cwd=m.path).stderr
    assert stored(m) == {"log": b"onetwo"}


@pytest.mark.parametrize("first", ["file.close()", "pass"], ids=["alone", "second"])
def test_a_writer_needs_no_spare_descriptor(mount, jobs, first):
    m = mount("hdfs")
    code = """
        import os, resource, sys

        file = open("file", "w")
        exec(sys.argv[1])
        os.close(lowest := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + 1, lowest + 1))
        os.write(os.open("file", os.O_WRONLY), b"row")
    """
    jobs.run(code, first, cwd=m.path)
    assert stored(m) == {"file": b"row"}


def test_a_failed_upload_of_a_file_that_was_never_closed_is_said(mount, jobs):
    m = mount("s3")
    with m.fail(errno.EIO, kinds="flush", path="file"):
        done = jobs.run("file = open('file', 'w'); file.write('row')", cwd=m.path, check=False)
    assert f"Input/output error: '{m.path}/file'" in done.stderr and stored(m) == {}

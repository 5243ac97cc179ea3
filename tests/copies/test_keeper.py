"""The keeper publishes behind a running job's back, and neither fails it nor gets in its way."""

import errno
import json
import shutil

from support import logs
from support.logs import rows
from support.trees import contents, copies_in
from support.waiting import eventually

OPEN_LOG = logs.APPEND + "    log = open('log', 'a', buffering=1)\n"


def test_a_mapping_that_changes_during_an_upload_is_no_conflict(mount, jobs):
    m = mount("s3")
    code = """
    import mmap
    with open("log", "w+b") as file:
        file.truncate(4)
        with mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:] = b"AAAA"
            print("mapped"); input()
            mapped[:] = b"BBBB"
            print("changed"); input()
            mapped[:] = b"CCCC"
    """
    with m.pause(kinds="create", path=".fsshim/*.json") as publishing:
        job = jobs.start(logs.APPEND + code, m.path)
        job.expect("mapped")
        publishing.wait()
        job.send()
        job.expect("changed")
    assert eventually(lambda: rows(m) == ["BBBB"])
    job.send()
    job.finish()
    assert contents(m.backing) == {"log": b"CCCC"}


def test_a_file_that_shrinks_during_an_upload_is_no_failure(mount, jobs):
    m = mount("s3")
    code = """
    import posix
    descriptor = os.open("log", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, 4)  # which the mount cannot take, so the file stays on its copy
    os.write(descriptor, b"long")
    input()
    posix.ftruncate(descriptor, 2)  # as C code does
    print("shrunk")
    os.close(descriptor)
    """
    with m.pause(kinds="create", path=".fsshim/*.json") as publishing:
        job = jobs.start(logs.APPEND + code, m.path)
        publishing.wait()
        job.send()
        job.expect("shrunk")
    assert "not published" not in job.finish().stderr
    assert contents(m.backing) == {"log": b"lo"}


def test_a_failure_that_the_keeper_has_put_right_does_not_fail_the_job(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("0\n")
    job = jobs.start(OPEN_LOG + "    print('open'); input(); print(1, file=log); input(); log.close()", m.path)
    job.expect("open")
    with m.fail(errno.ENOSPC, repeat=True, kinds="write"):
        job.send()
        assert eventually(lambda: "was not published" in job.stderr)
    assert eventually(lambda: contents(m.backing) == {"log": b"0\n1\n"})
    job.send()
    job.finish()


def test_one_damaged_copy_does_not_strand_the_others(mount, jobs):
    m = mount("s3")
    for name in ["log", *(f"other{n}" for n in range(6))]:
        (m.backing / name).write_text("0\n")
    code = """
    files = [open(f"other{n}", "a") for n in range(6)]
    print("open"); input()
    print(1, file=log); os.kill(os.getpid(), 15)
    """
    job = jobs.start(OPEN_LOG + code, m.path)
    job.expect("open")
    for copy in copies_in(jobs.scratch):
        if copy.name != "log":
            ledger = copy.parents[1] / "record.json"
            ledger.write_text(json.dumps({**json.loads(ledger.read_text()), "writers": 0}))
    assert eventually(lambda: len(list(jobs.scratch.glob("*/keepers/*/*"))) == 1)
    job.send()
    assert eventually(lambda: rows(m) == ["0", "1"] and not jobs.keepers())


def test_rows_arrive_while_the_job_runs_if_no_keeper_can(mount, jobs, tmp_path):
    m = mount("s3")
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    jobs.run(logs.APPEND + "    append(0)", m.path)  # which probes the mount
    assert eventually(lambda: not jobs.keepers())
    code = """
    sys.executable = sys.argv[2]
    log = open("log", "a", buffering=1)
    print(1, file=log); input()
    """
    jobs.start(logs.APPEND + code, m.path, broken)
    assert eventually(lambda: rows(m) == ["0", "1"])


def test_rows_go_on_arriving_once_each_after_scratch_is_cleaned(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("0\n")
    code = """
    with open("log", "a") as log:
        for row in b"1\\n", b"2\\n":
            os.write(log.fileno(), row)
            input()
    """
    job = jobs.start(logs.APPEND + code, m.path)
    assert eventually(lambda: rows(m) == ["0", "1"] and not (m.backing / ".fsshim").exists())
    shutil.rmtree(jobs.scratch, ignore_errors=True)
    job.send()
    assert eventually(lambda: "2" in rows(m))
    job.send()
    job.finish()
    assert contents(m.backing) == {"log": b"0\n1\n2\n"}


def test_a_forked_child_that_alone_holds_a_cleaned_copy_publishes_it(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    code = """
        import glob, os, shutil

        log, (closed, tell) = open("log", "a"), os.pipe()
        if not os.fork():
            os.read(closed, 1)
            for folder in glob.glob(os.environ["FSSHIM_SCRATCH"] + "/*/copies/*/"):
                shutil.rmtree(folder, ignore_errors=True)
            log.write("child\\n")
            log.close()
            os._exit(0)
        log.close()
        os.write(tell, b"!")
        assert os.wait()[1] == 0
    """
    jobs.run(code, cwd=m.path)
    assert (m.backing / "log").read_text() == "old\nchild\n"

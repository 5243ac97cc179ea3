"""Logs on mounts that cannot append: no row is lost, the cost is not quadratic, and the rows arrive."""

import errno

import pytest

from support.lockers import two_hosts
from support.logs import APPEND, SPENT, rows
from support.trees import contents, copies_in
from support.waiting import eventually


@pytest.mark.parametrize("profile", ["s3", "databricks", "alluxio", "rclone"])
def test_a_csv_logger_sees_its_own_rows_at_once(profile, mount, jobs):
    code = """
    for epoch in range(30):
        append(str(epoch))
        text = "".join(f"{row}\\n" for row in range(epoch + 1))
        assert os.path.getsize("log") == next(os.scandir()).stat().st_size == len(text)
        assert open("log").read() == text
    os.rename("log", "done")
    append("again")
    append("and again")
    os.unlink("log")
    """
    assert jobs.run(APPEND + code, mount(profile).path, shim=False, check=False).returncode == 1
    m = mount(profile)
    jobs.run(APPEND + code, m.path)
    assert contents(m.backing) == {"done": "".join(f"{row}\n" for row in range(30)).encode()}
    assert copies_in(jobs.scratch) == []


def test_a_loop_that_reopens_its_log_is_put_off_in_the_end_and_told_so(mount, jobs):
    m = mount("s3", latency=0.002)
    code = """
    import fsshim, itertools
    for row in itertools.count():
        append(row)
        if any(fallback["kind"] == "deferred closes" for fallback in fsshim.status()["fallbacks"]):
            break
        assert open(sys.argv[2]).read().split()[-1] == str(row)
    print(row)
    """
    done = jobs.run(APPEND + code, m.path, m.backing / "log")
    assert "rows arrive seconds late" in done.stderr and rows(m) == list(map(str, range(int(done.stdout) + 1)))


def test_ten_thousand_appends_send_at_most_twenty_times_the_file(mount, jobs):
    m = mount("s3")
    jobs.run(APPEND + "    for row in range(10_000): append(f'{row:999}')", m.path, timeout=280)
    assert rows(m) == [str(row) for row in range(10_000)]
    assert m.bytes_written <= 20 * 10_000_000


@pytest.mark.parametrize("profile, own_scratch", [("s3", False), ("s3", True), ("rclone", False), ("hdfs", False)])
def test_processes_that_share_a_log_lose_no_rows(profile, own_scratch, mount, jobs):
    m = mount(profile)
    code = """
    for row in range(60):
        append(f"{sys.argv[2]}-{row}")
        if row % 20 == 0:
            assert f"{sys.argv[2]}-{row}" in open("log").read().split()
    """
    scratch = [{"FSSHIM_SCRATCH": jobs.scratch_of(str(n))} if own_scratch else {} for n in range(4)]
    for job in [jobs.start(APPEND + code, m.path, n, env=scratch[n]) for n in range(4)]:
        job.finish()
    for n in range(4):
        assert [row for row in rows(m) if row.startswith(f"{n}-")] == [f"{n}-{row}" for row in range(60)]


@pytest.mark.parametrize("cached", [0, 60])
def test_two_hosts_merge_their_rows(cached, mount, jobs):
    first, second = two_hosts(mount, "s3", attr_timeout=cached, entry_timeout=min(cached, 1))
    (first.backing / "log").write_text("old\n")
    code = """
    with open("log", "a") as log:
        for row in range(20):
            log.write(f"{sys.argv[2]}{row}\\n")
            log.flush()
            os.fsync(log)
    """
    for job in [jobs.start(APPEND + code, m.path, host, host=host) for m, host in ((first, "a"), (second, "b"))]:
        job.finish()
    assert sorted(rows(first)) == sorted(["old", *(f"{host}{row}" for host in "ab" for row in range(20))])


def test_rows_arrive_by_timer_fsync_and_child(mount, jobs):
    m = mount("s3")
    code = """
    import subprocess
    append("1"); append("2")
    subprocess.run(["cat", "log"])
    log = open("log", "a", buffering=1)
    log.write("3\\n"); os.fsync(log.fileno())
    print("synced"); input()
    log.write("4\\n"); append("5")
    input()
    """
    job = jobs.start(SPENT + APPEND + code, m.path)
    job.expect("synced")
    assert job.stdout.split()[:2] == ["1", "2"] and rows(m) == list("123")
    job.send()
    assert eventually(lambda: (m.backing / "log").exists() and (m.backing / "log").read_text().split() == list("12345"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pool_workers_that_are_terminated_lose_no_rows(method, mount, jobs):
    m = mount("s3")
    code = f"""
    import multiprocessing
    if __name__ == "__main__":
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            pool.map(append, map(str, range(40)))
    """
    jobs.run(SPENT + APPEND + code, m.path)
    assert sorted(map(int, rows(m))) == list(range(40))


@pytest.mark.parametrize("profile, mode", [("s3", "w+"), ("s3", "a"), ("sequential", "a"), ("sequential", "w")])
def test_a_log_handed_to_a_child_gets_its_output(profile, mode, mount, jobs):
    m = mount(profile)
    code = f"""
    import subprocess
    with open("log", {mode!r}) as log:
        print("parent", file=log, flush=True)
        subprocess.run(["echo", "child"], stdout=log)
        subprocess.Popen(["sh", "-c", "sleep 1; echo orphan"], stdout=log, stderr=log, start_new_session=True)
    """
    jobs.run(APPEND + code, m.path)
    assert eventually(lambda: copies_in(jobs.scratch) == [] and rows(m) == ["parent", "child", "orphan"])


def test_a_deferred_failure_is_raised_by_the_next_operation(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("0\n")
    code = """
    append("1"); append("2")
    print("ready"); input()
    os.system("true")
    try:
        append("3")
    except OSError as error:
        print("raised", error)
    input()
    """
    job = jobs.start(SPENT + APPEND + code, m.path)
    job.expect("ready")
    with m.fail(errno.ENOSPC, repeat=True, kinds="write", path="*.part"):
        job.send()
        assert "No space" in job.expect("raised")
    job.send()
    job.finish()
    assert rows(m) == ["0", "1", "2"]


def test_a_failure_at_exit_sets_the_status(mount, jobs):
    m = mount("s3")
    job = jobs.start(SPENT + APPEND + "    append('1'); print('ready'); input(); append('2')", m.path)
    job.expect("ready")
    with m.fail(errno.EIO, repeat=True, kinds="write", path="*.part"):
        job.send()
        done = job.finish(check=False)
    assert done.returncode and "was not published" in done.stderr
    jobs.cli("recover")
    assert rows(m) == ["1", "2"]


def test_one_copy_lost_to_a_cleaner_of_temporary_files_costs_no_other(mount, jobs):
    m = mount("s3")
    code = """
    import glob
    for row in "12":
        with open("cleaned", "a") as other:
            other.write(row)
        append(row)
    os.unlink(*glob.glob(sys.argv[2] + "/**/cleaned", recursive=True))
    """
    done = jobs.run(SPENT + APPEND + code, m.path, jobs.scratch, check=False)
    assert done.returncode and "cleaned" in done.stderr
    assert rows(m) == ["1", "2"]


def test_standard_output_pointed_at_a_log_arrives_whole(mount, jobs):
    m = mount("s3")
    code = APPEND + "    os.dup2(os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1); print('buffered')"
    jobs.run(code, m.path, env={"PYTHONUNBUFFERED": None})
    assert rows(m) == ["buffered"]

"""A job may fork at any moment."""

import pytest

from support.trees import contents


@pytest.mark.parametrize("profile, mode", [("healthy", "w"), ("healthy", "a+"), ("s3", "a+")])
def test_children_forked_during_another_threads_first_call_run(mount, jobs, profile, mode):
    m = mount(profile)
    code = """
        import os, signal, sys, threading, time

        def write(name):
            with open(name, sys.argv[1]) as file:
                file.write(name)

        sys.setswitchinterval(1e-5)
        first = threading.Thread(target=write, args=["thread"])
        first.start()
        for number in range(8):
            if os.fork() == 0:
                signal.alarm(40)
                write(str(number))
                os._exit(0)
            time.sleep(0.001 * number)
        first.join()
        print([os.wait()[1] for _ in range(8)])
    """
    assert jobs.run(code, mode, cwd=m.path).stdout == f"{[0] * 8}\n"
    assert contents(m.backing) == {name: name.encode() for name in [*"01234567", "thread"]}


@pytest.mark.parametrize("mode", ["w", "a", "a+"])
def test_children_that_call_os_exit_do_not_repeat_buffered_output(mount, jobs, mode):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    code = """
        import os, sys

        with open("log", sys.argv[1]) as log:
            os.dup2(log.fileno(), 1)
        print("line")
        for _ in range(3):
            if os.fork() == 0:
                os._exit(0)
            os.wait()
    """
    jobs.run(code, mode, cwd=m.path, env={"PYTHONUNBUFFERED": None})
    assert contents(m.backing) == {"log": b"line\n" if mode == "w" else b"old\nline\n"}


@pytest.mark.parametrize("profile, mode", [("s3", "w"), ("s3", "a+"), ("hdfs", "w"), ("azureml", "w")])
def test_a_descriptor_that_idle_workers_inherited_does_not_block_a_replace(mount, jobs, profile, mode):
    m = mount(profile)
    (m.backing / "result").write_text("old")
    code = """
        import multiprocessing, os, sys

        file = open("temporary", sys.argv[1])
        with multiprocessing.get_context("fork").Pool(2) as pool:
            file.write(str(pool.map(abs, [-1, -2])))
            file.close()
            os.replace("temporary", "result")
    """
    jobs.run(code, mode, cwd=m.path)
    assert contents(m.backing) == {"result": b"[1, 2]"}


@pytest.mark.parametrize("python", ["py312", "py314"])
def test_a_job_with_no_threads_forks_without_a_warning(mount, jobs, python):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    code = """
        import os, sqlite3, warnings

        def fork():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if os.fork() == 0:
                    os._exit(0)
            os.wait()
            print([str(warning.message) for warning in caught])

        for row in range(3):
            with open("log", "a") as log:
                print(row, file=log)
        fork()
        with open("log", "a") as log:
            print("open", file=log, flush=True)
            fork()
        database = sqlite3.connect("db", isolation_level=None)
        database.execute("CREATE TABLE t (x)")
        database.execute("INSERT INTO t VALUES (1)")
        fork()
    """
    assert jobs.run(code, cwd=m.path, python=python).stdout == "[]\n" * 3
    assert (m.backing / "log").read_text() == "old\n0\n1\n2\nopen\n"


@pytest.mark.parametrize("profile", ["hdfs", "s3"])
def test_a_child_may_reopen_the_log_that_its_parent_holds(mount, jobs, profile):
    m = mount(profile)
    code = """
        import os

        with open("log", "a") as held:
            print("before", file=held, flush=True)
            if os.fork() == 0:
                with open("log", "a") as log:
                    print("child", file=log)
                os._exit(0)
            os.wait()
            print("after", file=held)
    """
    jobs.run(code, cwd=m.path)
    assert contents(m.backing) == {"log": b"before\nchild\nafter\n"}

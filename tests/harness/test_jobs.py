"""Jobs run where and how the tests ask. fsshim plays no part here."""

import os
import signal

import pytest


@pytest.mark.parametrize("python", ["current", "old", "detectron2"])
def test_environment_has_the_package(jobs, python):
    jobs.run("import importlib.util as u; assert u.find_spec('fsshim')", python=python, shim=False)


def test_settings_are_not_inherited(jobs, monkeypatch):
    monkeypatch.setenv("FSSHIM_LOCKS", "off")
    done = jobs.run("import os; print(*(n for n in os.environ if 'FSSHIM' in n))", shim=False)
    assert done.stdout == "FSSHIM_SCRATCH\n"


def test_failure_shows_the_output(jobs):
    with pytest.raises(AssertionError, match=r"(?s)status 1.*progress.*ZeroDivisionError"):
        jobs.run("print('progress'); 1 / 0", shim=False)
    with pytest.raises(AssertionError, match="did not end"):
        jobs.run("import time; time.sleep(60)", shim=False, timeout=0.1)


def test_hosts(jobs):
    code = """
        import os, socket
        assert os.readlink("/proc/self") == str(os.getpid())
        boot = open("/proc/sys/kernel/random/boot_id").read().strip()
        print(socket.gethostname(), os.readlink("/proc/self/ns/pid"), boot, os.environ["FSSHIM_SCRATCH"])
    """
    a, again, b = (jobs.run(code, host=host, shim=False).stdout.split() for host in "aab")
    assert a == again and a[0] == "a"
    assert not set(a) & set(b)


@pytest.mark.parametrize("host", [None, "a"])
def test_signals_reach_the_interpreter(jobs, host):
    job = jobs.start("while True: print(input().upper())", host=host, shim=False)
    job.send("one")
    assert job.expect() == "ONE"
    os.kill(job.pid, signal.SIGSTOP)
    os.kill(job.pid, signal.SIGCONT)
    job.send("two")
    job.expect("TWO")
    job.terminate()
    assert job.wait() == -signal.SIGTERM

"""A detached program leaves no trace in the job that started it."""

import json
import shutil

import pytest

from support import Unavailable

REPORT = """
import json, os, signal
held = [number for number in range(300) if os.path.exists(f"/proc/self/fd/{number}")]
mask = list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
os.write(5, json.dumps([held, os.getcwd(), mask, os.environ["FSSHIM"], os.readlink("/proc/self/fd/2")]).encode())
os.write(1, str(os.getsid(0)).encode())
"""
JOB = """
    import json, os, signal, sys, threading, time
    if sys.argv[2] == "no ctypes":
        sys.modules["ctypes"] = None
    if sys.argv[2] == "another processor":
        from fsshim.base import system
        system.uname = lambda: os.uname_result(("Linux", "", "", "", "s390x"))
    from fsshim.filesystem import launching

    seen = []
    signal.signal(signal.SIGCHLD, lambda *_: seen.append("SIGCHLD"))
    os.register_at_fork(before=lambda: seen.append("fork hook"))
    threading.Thread(target=time.sleep, args=[100], daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    (report, to_report), (session, to_session) = os.pipe(), os.pipe()
    os.dup2(to_report, 200)
    assert launching.start_detached(["-I", "-S", "-c", sys.argv[1]], {5: to_report, 1: to_session}, blocked=[15])
    for number in (to_report, to_session, 200):
        os.close(number)
    assert int(open(session).read()) != os.getsid(0)
    found = json.load(open(report))
    time.sleep(0.2)
    try:
        seen.append(os.waitpid(-1, os.WNOHANG))
    except ChildProcessError:
        pass
    sys.executable = "/no/such/python"
    print(json.dumps([found, list(seen), launching.start_detached(["-c", ""])]))
"""
CLEAN = [[0, 1, 2, 5], "/", [15], "0", "/dev/null"]


@pytest.mark.parametrize("python", ["current", "old"])
def test_the_job_cannot_tell(jobs, python):
    assert json.loads(jobs.run(JOB, REPORT, "", python=python).stdout) == [CLEAN, [], False]


def test_nor_can_a_job_that_is_its_containers_init(jobs):
    if not shutil.which("unshare"):
        raise Unavailable("unshare is not installed")
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    assert json.loads(jobs.run(JOB, REPORT, "", prefix=prefix).stdout) == [CLEAN, [], False]


@pytest.mark.parametrize("reason", ["no ctypes", "another processor"])
def test_it_starts_in_the_plain_way(jobs, reason):
    assert json.loads(jobs.run(JOB, REPORT, reason).stdout) == [CLEAN, ["SIGCHLD"], False]


def test_nor_can_a_job_under_gvisor(jobs, tmp_path):
    if not shutil.which("runsc"):
        raise Unavailable("runsc is not installed")
    prefix = ["runsc", "--network=none", "--ignore-cgroups", f"--root={tmp_path}", "do", "--force-overlay=false"]
    if jobs.run("pass", shim=False, prefix=prefix, check=False).returncode:
        raise Unavailable("gVisor does not start")
    assert json.loads(jobs.run(JOB, REPORT, "", prefix=prefix).stdout) == [CLEAN, [], False]

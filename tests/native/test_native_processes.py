"""The supervisor passes signals, job control, streams and statuses through, and refuses where it cannot work."""

import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from support import supervised
from support.trees import contents, copies_in
from support.waiting import eventually

NEEDED = "FSSHIM_ASSUME=" + supervised.NEEDED["FSSHIM_ASSUME"]
# As a container's own filter does, this makes one system call fail.
FORBIDDING = """
    import ctypes, os, struct, sys
    from fsshim.native import seccomp
    number, refusal = seccomp.NUMBER[sys.argv[1]], 0x50000 | int(sys.argv[2])
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, refusal), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    seccomp.prctl(38, 1)
    seccomp.syscall("seccomp", 1, 0, struct.pack("HP", len(rules), ctypes.addressof(code)))
    os.execv(sys.executable, [sys.executable, *sys.argv[3:]])
"""


def state_of(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


@pytest.mark.parametrize(
    "command, status",
    [(["sh", "-c", "exit 5"], 5), (["sh", "-c", "kill -TERM $$"], 143), (["no-such-program"], 127), (["/"], 126)],
)
def test_the_status_comes_back(command, status, jobs):
    assert supervised.run(jobs, *command, check=False, on_disks=True).returncode == status


def test_streams_descriptors_and_signal_settings_are_the_commands_own(jobs):
    show = "grep '^Sig[BI]' /proc/self/status; ls /proc/self/fd; cat; echo complaint >&2"
    job = supervised.start(jobs, "sh", "-c", f"{show}; echo $FSSHIM_NATIVE >&2", on_disks=True)
    job.send("a line")
    done = job.finish()
    assert done.stdout == subprocess.run(["sh", "-c", show], input="a line\n", capture_output=True, text=True).stdout
    assert done.stderr == "complaint\n1\n"


@pytest.mark.parametrize("to_group", [False, True])
def test_a_terminated_command_is_served_to_its_end(to_group, mount, jobs):
    m = mount("s3")
    script = "trap 'echo last >> log; exit 3' TERM; echo first >> log; echo ready; while :; do sleep 0.05; done"
    job = supervised.start(jobs, "bash", "-c", script, cwd=m.path)
    job.expect("ready")
    job.signal_group(signal.SIGTERM) if to_group else job.terminate()
    assert job.finish(check=False).returncode == 3
    assert contents(m.backing)["log"] == b"first\nlast\n"


COUNTING = """
    import signal, sys, time
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    print("ready")
    for _ in sys.stdin:
        signal.sigwait({signal.SIGTERM})
        print("again" if signal.sigtimedwait({signal.SIGTERM}, 0.7) else "once")
"""


@pytest.mark.parametrize("door", [["-m", "fsshim", "run", "--"], supervised.SUPERVISE])
def test_a_signal_arrives_once(door, jobs):
    def to_each_process(number):
        family = [job.pid]
        for process in family:
            family += map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split())
        for process in family:
            os.kill(process, number)

    job = jobs.start_python(*door, "python", jobs.script(COUNTING), shim=False, env=supervised.NEEDED)
    job.expect("ready")
    for send in (job.signal_group, job.send_signal, to_each_process, job.signal_group):
        job.send(), send(signal.SIGTERM)
        assert job.expect() == "once", send
    job.finish()


def test_no_supervisor_starts_where_no_mount_is_served(jobs):
    script = "grep '^Seccomp_filters' /proc/self/status; echo $FSSHIM $FSSHIM_NATIVE"
    wanted = subprocess.run(["sh", "-c", script], env={"FSSHIM": "1"}, capture_output=True, text=True).stdout
    assert supervised.shell(jobs, script, env={"FSSHIM_SKIP_MOUNTS": "/"}).stdout == wanted


def test_job_control_at_a_terminal(jobs):
    script = jobs.script("""
        import os, signal
        signal.signal(signal.SIGINT, lambda *_: print("inter" + "rupted", flush=True))
        print("pro" + "cess", os.getpid(), flush=True)
        print("got", input().upper())
        raise SystemExit(9)
    """)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    seen = bytearray()

    def shows(text):
        def has_arrived():
            try:
                seen.extend(os.read(ours, 4096))
            except BlockingIOError:
                pass
            return text.encode() in seen

        assert eventually(has_arrived, 60), seen.decode()

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    bash = ["env", "--default-signal", "HISTFILE=", NEEDED, "setsid", "--ctty", "bash", "--norc", "-i"]
    with subprocess.Popen(bash, **streams) as terminal:
        try:
            os.write(ours, " ".join([sys.executable, *supervised.SUPERVISE, sys.executable, f"{script}\n"]).encode())
            shows("process ")
            command = int(seen.partition(b"process ")[2].split()[0])
            os.write(ours, b"\x03")
            shows("interrupted")
            os.write(ours, b"\x1a")
            shows("Stopped")
            assert eventually(lambda: state_of(command) == "T")
            os.write(ours, b"fg; echo status=$?\n")
            assert eventually(lambda: state_of(command) != "T")
            os.write(ours, b"word\n")
            shows("got WORD")
            shows("status=9")
            assert seen.count(b"interrupted") == 1
        finally:
            terminal.kill()
            os.close(ours), os.close(theirs)


def test_a_descendant_that_outlives_the_command_is_served(mount, jobs):
    m, go = mount("s3"), jobs.cwd / "go"
    (m.backing / "log").write_text("old\n")
    later = f"until [ -e {go} ]; do sleep 0.05; done; echo late >&3; echo new > a; mv a b"
    job = supervised.start(
        jobs, "sh", "-c", f"exec 3>> log; echo early >&3; ({later}) >/dev/null 2>&1 & echo; read _; :", cwd=m.path
    )
    job.expect()
    supervisor = supervised.supervisor_of(job)
    job.finish()
    assert contents(m.backing) == {"log": b"old\nearly\n"}
    go.touch()
    assert eventually(lambda: state_of(supervisor) == "Z")
    assert contents(m.backing) == {"log": b"old\nearly\nlate\n", "b": b"new\n"}
    assert copies_in(jobs.scratch) == []


@pytest.mark.parametrize("script", ["echo new >> file", "printf new | dd of=file conv=notrunc || :"])
def test_a_failed_publish_gives_74_and_keeps_the_data(script, mount, jobs):
    m = mount("s3")
    (m.backing / "file").write_text("old")
    supervised.shell(jobs, "echo >> probed", cwd=m.path)
    with m.fail(28, kinds="write", repeat=True):
        done = supervised.shell(jobs, script, cwd=m.path, check=False)
    assert done.returncode == 74 and "was not published" in done.stderr
    jobs.cli("recover")
    assert eventually(lambda: (m.backing / "file").read_text() == ("oldnew\n" if ">>" in script else "new"))


def test_the_status_waits_for_the_publish(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    with m.pause(kinds="write", path="log") as pause:
        job = supervised.start(jobs, "sh", "-c", "echo row >> log; echo ending", cwd=m.path)
        job.expect("ending")
        pause.wait()
        time.sleep(0.5)
        assert job.poll() is None
    job.finish()
    assert contents(m.backing) == {"log": b"old\nrow\n"}


def test_one_supervisor_serves_a_job_that_asks_again(mount, jobs):
    m = mount("s3")
    supervised.run(jobs, "python", *supervised.SUPERVISE, "sh", "-ec", "echo row > a; mv a b", cwd=m.path)
    assert contents(m.backing) == {"b": b"row\n"}


def test_it_refuses_under_another_programs_listener(jobs):
    code = """
        import os, sys
        from fsshim.native import seccomp
        os.set_inheritable(seccomp._install_filter([(6, 0, 0, 0x7FFF0000)]), True)
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    """
    done = jobs.run(code, *supervised.SUPERVISE, "touch", "ran", shim=False, check=False, env=supervised.NEEDED)
    assert done.returncode == 2 and "already listens" in done.stderr
    assert os.listdir(jobs.cwd) == []


@pytest.mark.parametrize(
    "call, number, reason", [("seccomp", 22, "lacks seccomp"), ("process_vm_readv", 1, "ptrace_scope")]
)
def test_it_refuses_in_a_container_that_forbids_it(call, number, reason, jobs):
    done = jobs.run(
        FORBIDDING, call, number, *supervised.SUPERVISE, "touch", "ran", shim=False, check=False, env=supervised.NEEDED
    )
    assert done.returncode == 2 and reason in done.stderr
    assert os.listdir(jobs.cwd) == []


def test_it_needs_no_privileges(jobs):
    supervised.require("setpriv")
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    script = "grep CapEff /proc/self/status; echo a > a; flock lock mv a b; echo b >> b"
    env = {"FSSHIM_ASSUME": f"{jobs.cwd}=no-rename,no-append,no-flock"}
    done = supervised.shell(jobs, script, prefix=powerless, env=env)
    assert int(done.stdout.split()[1], 16) == 0 and "copying and deleting" in done.stderr
    assert contents(jobs.cwd) == {"b": b"a\nb\n", "lock": b""}


def test_descriptors_are_told_apart_on_a_cluster_filesystem_without_locks(mount, jobs):
    """Its opens need no fallback, and Python's patches send them past the supervisor on any other host."""
    m = mount("nolocks-38", subtype="cluster")
    site = jobs.script("""
        import sys
        from fsshim.filesystem import mount_table
        mount_table.CLUSTER_TYPES |= {"fuse.cluster"}
        mount_table.expire()
    """).read_text()
    client = """
        import fcntl, os
        def takes(descriptor):
            try:
                return not fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        one, other = (os.open("lock", os.O_RDWR | os.O_CREAT) for _ in range(2))
        print(takes(one), takes(other), takes(twin := os.dup(one)))
        os.close(one), os.close(twin)
        print(os.open("lock", os.O_RDWR) == one, takes(other), takes(one))
    """
    launcher = site + "from fsshim import cli; sys.exit(cli.main(sys.argv[1:]))"
    command = ["run", "--native", "--", "python", jobs.script(site + textwrap.dedent(client))]
    assert jobs.run(launcher, *command, shim=False, cwd=m.path).stdout == "True False True\nTrue True False\n"

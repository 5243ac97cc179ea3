"""Ctrl-C and time-outs reach the job wherever they land, and cost it no data."""

import signal

import pytest

from support.hdf5 import datasets
from support.trees import contents
from support.waiting import eventually

ROWS = """
    import random, signal, sys

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    random.seed(1)
    signal.signal(signal.SIGALRM, interrupt)
    for number in range(20):
        file, fired, row = open(str(number), sys.argv[1]), [], 0
        file.write("0\\n")
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.01))
            while not fired:
                row += 1
                file.write(f"{row}\\n")
                file.flush()
            sys.exit("the interrupt was swallowed")
        except KeyboardInterrupt:
            file.close()
"""


@pytest.mark.parametrize("profile, mode", [("s3", "w"), ("s3", "w+"), ("s3", "a"), ("hdfs", "w"), ("hdfs", "a+")])
def test_an_interrupted_write_stores_each_row_once(mount, jobs, profile, mode):
    m = mount(profile)
    jobs.run(ROWS, mode, cwd=m.path)
    stored = contents(m.backing)
    assert sorted(stored) == sorted(map(str, range(20)))
    for data in stored.values():
        rows = [int(row) for row in data.split()]
        assert rows and rows == list(range(len(rows)))


TIME_OUTS = """
    import os, random, signal, sys

    def time_out(*_):
        fired.append(True)
        raise TimeoutError

    def work():
        with open("a", "w") as file:
            file.write("data")
        os.rename("a", "b")
        os.stat("b")
        os.listdir()

    random.seed(1)
    signal.signal(signal.SIGALRM, time_out)
    # Python discards what a finalizer raises, whoever wrote the finalizer.
    sys.unraisablehook = lambda _: discarded.append(True)
    work()
    swallowed = 0
    for _ in range(int(sys.argv[1])):
        fired, discarded = [], []
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0002, float(sys.argv[2])))
            while not fired:
                work()
            swallowed += not discarded
        except TimeoutError:
            pass
    work()
    print(swallowed, open("b").read())
"""


@pytest.mark.parametrize("profile, rounds, longest", [(None, 200, 0.002), ("healthy", 60, 0.01), ("s3", 40, 0.05)])
def test_every_time_out_arrives(mount, jobs, profile, rounds, longest):
    done = jobs.run(TIME_OUTS, rounds, longest, cwd=profile and mount(profile).path)
    assert done.stdout == "0 data\n"


INTERRUPTED_CLOSE = """
    import random, signal, sys, time
    import h5py

    def filled(number):
        file = h5py.File(f"{number}.h5", "w")
        file["x"] = number
        return file

    random.seed(1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    files = [filled(0)]
    started = time.monotonic()
    files[0].close()
    duration = time.monotonic() - started
    for number in range(1, 30):
        files.append(filled(number))
        try:
            # Mostly early, where the steps are short.
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + duration * random.random() ** 3)
            files[-1].close()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            print("interrupted")
            if sys.argv[1] == "close again":
                files[-1].close()
"""


@pytest.mark.parametrize("then", ["close again", "exit"])
def test_an_hdf5_file_whose_close_is_interrupted_is_stored(mount, jobs, then):
    m = mount("hdfs")
    assert "interrupted" in jobs.run(INTERRUPTED_CLOSE, then, cwd=m.path).stdout
    assert sorted(contents(m.backing)) == sorted(f"{number}.h5" for number in range(30))
    for number in range(30):
        assert datasets(m.backing / f"{number}.h5") == {"x": number}


def test_ctrl_c_during_exit_skips_nothing_in_silence(mount, jobs):
    m = mount("sequential", locks=38)
    for name in "first", "second":
        (m.backing / name).write_text("old\n")
    code = """
        import fcntl, signal
        import h5py

        signal.signal(signal.SIGINT, signal.default_int_handler)
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        logs = [open(name, "a") for name in ("first", "second")]
        model = h5py.File("model.h5", "w")
        model["x"] = 1
        for log in logs:
            log.write("new\\n")
        print("ready")
        input()
    """
    job = jobs.start(code, cwd=m.path)
    job.expect("ready")
    with m.pause(kinds="write") as pause:
        job.send()
        pause.wait()
        job.send_signal(signal.SIGINT)
    said = job.finish(check=False).stderr

    def is_named(name):
        return any(name in line and str(jobs.scratch) in line for line in said.splitlines())

    def stored(name):
        return contents(m.backing).get(name, b"")

    for name in "first", "second":
        assert is_named(name) or eventually(lambda name=name: stored(name) == b"old\nnew\n"), said
    if not is_named("model.h5"):
        assert eventually(lambda: stored("model.h5") and not jobs.keepers()), said
        assert datasets(m.backing / "model.h5") == {"x": 1}
    assert eventually(lambda: not list(m.backing.glob(".fsshim-lock-*.flock"))), said

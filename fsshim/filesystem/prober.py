"""The probe's own program: `prober.py PATH CAPABILITY...` prints one line of JSON.

A call on a mount can hang beyond the reach of any signal, and a thread stuck in one would keep the job from
exiting. So each check runs in a process that nobody has to wait for. PATH is a folder to write in, or a file
to try a lock on.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import json
import os
import posix
import select
import signal
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Optional, Tuple

    # whether it works (None: could not test), and a remark
    Answer = Tuple[Optional[bool], Optional[str]]
if TYPE_CHECKING or __package__:
    from . import checks
else:
    import checks

CHECK_SECONDS = 15
HANGS = "never returns"
_PREFIX = ".fsshim-probe-"
_ANSWERS = "answers-v1.json"
# These say something about the folder or the moment, and nothing about the mount.
_CIRCUMSTANCES = (errno.EACCES, errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ENOTCONN, errno.ETIMEDOUT)


def answer(check: Callable[[], str | None]) -> Answer:
    try:
        return True, check()
    except checks.Untestable as reason:
        return None, str(reason)
    except checks.Unsupported as reason:
        return False, str(reason)
    except OSError as error:
        return None if error.errno in _CIRCUMSTANCES else False, f"errno {error.errno}, {error.strerror}"


def run_apart(jobs: dict[str, Callable[[], str | None]]) -> dict[str, Answer]:
    """Run the checks side by side, each in its own process."""
    workers = {}
    for name, check in jobs.items():
        reading, writing = os.pipe()
        worker = os.fork()
        if worker == 0:
            try:
                os.dup2(writing, 1)
                os.write(1, json.dumps(answer(check)).encode())
            finally:
                os._exit(0)
        os.close(writing)
        workers[name] = (worker, reading)
    deadline = time.monotonic() + CHECK_SECONDS
    return {name: _collect(worker, reading, deadline) for name, (worker, reading) in workers.items()}


def _collect(worker: int, reading: int, deadline: float) -> Answer:
    while not select.select([reading], [], [], 0.1)[0]:
        if _is_dying(worker):
            return False, HANGS
        if time.monotonic() > deadline:
            os.kill(worker, signal.SIGKILL)
            return None, "no answer in time"
    text = os.read(reading, 4096)
    status = os.waitpid(worker, 0)[1]  # its files are closed only once it is gone
    if text:
        works, remark = json.loads(text)
        return works, remark
    if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM:
        return False, HANGS
    return None, "the check crashed"


def _is_dying(worker: int) -> bool:
    """Whether the alarm around a lock call has gone off in a process that is too stuck to die."""
    with contextlib.suppress(OSError), open(f"/proc/{worker}/status") as status:
        pending = [int(line.split()[1], 16) for line in status if line.startswith(("SigPnd", "ShdPnd"))]
        return any(mask >> (signal.SIGALRM - 1) & 1 for mask in pending)
    return False


def run_in_processes(folder: str, names: set[str]) -> dict[str, Answer]:
    return run_apart({name: functools.partial(checks.CHECKS[name], os.path.join(folder, name)) for name in names})


def run_on_threads(folder: str, names: set[str]) -> dict[str, Answer]:
    """For a job that cannot start a process. A check that hangs is left behind."""
    answers: dict[str, Answer] = dict.fromkeys(names, (None, "no answer in time"))

    def run(name: str) -> None:
        answers[name] = answer(lambda: checks.CHECKS[name](os.path.join(folder, name)))

    threads = [threading.Thread(target=run, args=[name], daemon=True) for name in names]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + CHECK_SECONDS
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return dict(answers)


def probe_folder(folder: str, names: list[str], run: Callable[[str, set[str]], dict[str, Answer]]) -> dict[str, Answer]:
    earlier = _answers_left_in(folder)
    if earlier:
        return earlier
    own = os.path.join(folder, _PREFIX + os.urandom(8).hex())
    try:
        os.mkdir(own)
        answers = {"unlink": answer(lambda: checks.unlink(os.path.join(own, "unlink")))}
        deletes = answers["unlink"][0]
        if deletes is None:
            return dict.fromkeys(names, answers["unlink"])
        # A folder that cannot be removed is made once, so it has to answer every question.
        answers.update(run(own, set(names if deletes else checks.CHECKS) - {"unlink"}))
        if not deletes:
            with open(os.path.join(own, _ANSWERS), "w") as file:
                json.dump(answers, file)
        return answers
    except OSError as error:
        return dict.fromkeys(names, (None, error.strerror))
    finally:
        _remove(own)


def _answers_left_in(folder: str) -> dict[str, Answer]:
    """What a probe found that could not clean up, as long as that is still so."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), posix.scandir(folder) as found:
        for entry in itertools.islice(found, 1000):  # object stores list dot files first
            path = os.path.join(entry.path, _ANSWERS)
            if entry.name.startswith(_PREFIX) and entry.is_dir(follow_symlinks=False) and os.path.isfile(path):
                with open(path) as file:
                    stored = json.load(file)
                try:
                    os.unlink(path)
                except OSError:
                    if os.access(entry.path, os.W_OK):  # else it is only somebody else's
                        return {name: (stored[name][0], stored[name][1]) for name in checks.CHECKS if name in stored}
                _remove(entry.path)
    return {}


def _remove(folder: str) -> None:
    for pause in (0, 0.05, 0.25):  # a file may still be finishing
        time.sleep(pause)
        for parent, _, names in os.walk(folder, topdown=False):
            for name in names:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(parent, name))
            with contextlib.suppress(OSError):
                os.rmdir(parent)
        if not os.path.lexists(folder):
            return


def main(path: str, *names: str) -> None:
    # Leave the job's family and let go of its pipes and locks, so that nothing of the job waits for us.
    if os.fork():
        os._exit(0)
    os.setsid()
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGALRM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    if os.path.isdir(path):
        answers = probe_folder(path, list(names), run_in_processes)
    else:
        answers = run_apart({name: functools.partial(checks.lock_existing, name, path) for name in names})
    print(json.dumps(answers), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

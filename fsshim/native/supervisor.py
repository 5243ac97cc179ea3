"""The supervisor's process, which stands between `fsshim run` and the command.

It is the ancestor of every process that it serves, orphans too, because only an ancestor may read their memory.
It reports the command's status as soon as everything is published, and stays until the last descendant has gone.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import select
import signal
import stat
import sys
from typing import Callable, NoReturn

from ..base import report, runtime, system
from ..base.errors import attempt, ignoring
from ..filesystem import descriptors
from . import listening, seccomp

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class Supervised:
    """The command, as `fsshim run` sees it. SIGCHLD arrives when `poll` has news."""

    def __init__(self, command: list[str], environment: dict[str, str], prepare: Callable[[], object]) -> None:
        self._news, writing = system.pipe()
        launcher = system.getpid()
        self._supervisor = system.fork()
        if not self._supervisor:
            try:
                _supervise(lambda: _execute(command, environment, prepare), launcher, writing)
            except BaseException as error:
                report.alarm(f"the supervisor failed: {error!r}")
            finally:
                system._exit(0)
        system.close(writing)
        system.set_blocking(self._news, False)

    def poll(self) -> int | None:
        news = attempt(system.read, self._news, 16)
        if news == b"":
            report.alarm("the supervisor has died, so the command was killed")
            return runtime.EX_IOERR
        return None if news is None else int(news)

    def send_signal(self, number: int) -> None:
        system.kill(self._supervisor, number)


def _execute(command: list[str], environment: dict[str, str], prepare: Callable[[], object]) -> NoReturn:
    # With no supervisor its calls would fail, and its locks would be gone.
    seccomp.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):  # Python's own doing
        if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    prepare()
    try:
        os.execvpe(command[0], command, {**environment, "FSSHIM_NATIVE": "1"})
    except OSError as error:
        report.alarm(f"cannot run {command[0]}: {error.strerror}")
        system._exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)


def _supervise(execute: Callable[[], NoReturn], launcher: int, news: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    seccomp.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    command, listener = seccomp.start_child(execute)
    # Out of the way of the standard streams, which the job may have closed.
    news, listener = (system.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3) for descriptor in (news, listener))
    _detach()
    listening.Listener(listener).start()

    status = _wait_for(command, launcher)
    serving = runtime.loaded(listening.SERVING)
    if serving and not serving.command_has_ended():
        status = runtime.EX_IOERR
    if not stat.S_ISREG(system.fstat(2).st_mode) and not system.isatty(2):
        system.dup2(0, 2)  # whoever reads the pipe must not have to wait for us
    with ignoring():
        system.write(news, b"%d" % status)
    if system.getppid() == launcher:
        system.kill(launcher, signal.SIGCHLD)

    last_user_gone = select.poll()
    last_user_gone.register(listener, select.POLLHUP)
    while not last_user_gone.poll(0):  # waiting in poll would wake this thread for every trapped call
        signal.sigtimedwait({signal.SIGCHLD}, 1)
        _reap()
    serving = runtime.loaded(listening.SERVING)
    if serving:
        serving.command_has_ended()
    runtime.finish()


def _detach() -> None:
    """Leave the terminal's signals, the job's files and its working folder to the job."""
    system.setsid()
    system.chdir("/")
    for descriptor in descriptors.own():
        if descriptor > 2 and attempt(system.get_inheritable, descriptor):
            attempt(system.close, descriptor)
    has_stderr = attempt(system.get_inheritable, 2)
    nothing = system.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1) if has_stderr else (0, 1, 2):
        system.dup2(nothing, descriptor)
    descriptors.are_borrowed = True
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(0.0005)  # a trapped call must not wait long for a thread that is publishing


def _wait_for(command: int, launcher: int) -> int:
    while True:
        arrived = signal.sigwaitinfo(signal.valid_signals())
        if arrived.si_signo != signal.SIGCHLD and arrived.si_pid == launcher:
            attempt(system.kill, command, arrived.si_signo)
        status = _reap().get(command)
        if status is not None:
            return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _reap() -> dict[int, int]:
    ended = {}
    while (found := attempt(system.waitpid, -1, os.WNOHANG)) and found[0]:
        ended[found[0]] = found[1]
    return ended

"""The supervisor's process, which stands between `fsshim run` and the command.

It is the ancestor of every process that it serves, orphans too, because only an ancestor may read their memory.
It reports the command's status as soon as everything is published, and stays until the last descendant has gone.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import fcntl
import os
import resource
import select
import stat
import sys

from ..base import late, report, runtime, system
from ..base.errors import attempt, ignoring
from . import availability, listening, processes, seccomp
from .listening import serving

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, NoReturn

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_USAGE_ERROR = 2
# Not -1000, which would leave a supervisor that has itself run away with nothing to stop it.
_OOM_ADJUSTMENT = b"-999"


class Supervised:
    """The command, as `fsshim run` sees it. SIGCHLD arrives when `poll` has news."""

    def __init__(self, execute: Callable[[], NoReturn]) -> None:
        self._news, writing = system.pipe()
        launcher = system.getpid()
        self._supervisor = system.fork()
        if not self._supervisor:
            try:
                _supervise(execute, launcher, writing)
            except BaseException as error:
                report.alarm(f"the supervisor failed: {error!r}")
            finally:
                system._exit(0)
        system.close(writing)
        self.pid = int(system.read(self._news, 16) or 0)
        system.set_blocking(self._news, False)

    def poll(self, _ended: dict[int, int]) -> int | None:
        news = attempt(system.read, self._news, 16)
        if news == b"":
            report.alarm("the supervisor has died, so the command was killed")
            return runtime.EX_IOERR
        return None if news is None else int(news)

    def send_signal(self, number: int) -> None:
        attempt(system.kill, self._supervisor, number)


def _execute(execute: Callable[[], NoReturn]) -> NoReturn:
    # With no supervisor its calls would fail, and its locks would be gone.
    seccomp.prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL)
    execute()


def _supervise(execute: Callable[[], NoReturn], launcher: int, news: int) -> None:
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    seccomp.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        command, listener = availability.start(lambda: _execute(execute))
    except OSError as error:
        report.alarm(f"--native is not available: {availability.explanation(error)}")
        return _tell(news, 0, _USAGE_ERROR)
    _tell(news, command)
    runtime.process.children_started = 0  # the command has inherited no file that we will write
    # Out of the way of the standard streams, which the job may have closed.
    news, listener = (system.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3) for descriptor in (news, listener))
    _detach()
    listening.Listener(listener, availability.has_cluster_without_locks()).start()

    status = _wait_for(command, launcher)
    if late.is_loaded(serving) and not serving.command_has_ended():
        status = runtime.EX_IOERR
    if not stat.S_ISREG(system.fstat(2).st_mode) and not system.isatty(2):
        system.dup2(0, 2)  # whoever reads the pipe must not have to wait for us
    _tell(news, status)
    if system.getppid() == launcher:
        system.kill(launcher, _signal.SIGCHLD)

    last_user_gone = select.poll()
    last_user_gone.register(listener, select.POLLHUP)
    while not last_user_gone.poll(0):  # waiting in poll would wake this thread for every trapped call
        _signal.sigtimedwait({_signal.SIGCHLD}, 1)
        processes.reap()
    if late.is_loaded(serving):
        serving.command_has_ended()
    runtime.finish()


def _tell(news: int, *numbers: int) -> None:
    with ignoring():
        system.write(news, b"".join(b"%16d" % number for number in numbers))


def _detach() -> None:
    """Leave the terminal's signals, the job's files and its working folder to the job."""
    system.setsid()
    system.chdir("/")
    for descriptor in processes.descriptors(system.getpid()):
        if descriptor > 2 and attempt(system.get_inheritable, descriptor):
            attempt(system.close, descriptor)
    has_stderr = attempt(system.get_inheritable, 2)
    nothing = system.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1) if has_stderr else (0, 1, 2):
        system.dup2(nothing, descriptor)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    except ValueError:  # the hard limit is above what the kernel allows now
        pass
    with ignoring(), open("/proc/self/oom_score_adj", "wb", buffering=0) as adjustment:
        adjustment.write(_OOM_ADJUSTMENT)  # only a privileged process may
    sys.setswitchinterval(0.0005)  # a trapped call must not wait long for a thread that is publishing


def _wait_for(command: int, launcher: int) -> int:
    while True:
        arrived = _signal.sigwaitinfo(_signal.valid_signals())
        if arrived.si_signo != _signal.SIGCHLD and arrived.si_pid == launcher:
            attempt(system.kill, command, arrived.si_signo)
        status = processes.reap().get(command)
        if status is not None:
            return status

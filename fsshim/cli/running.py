"""Standing in for a command: its signals reach it once, and its status comes back. Orphans are reaped, as by init."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import errno
import os

from ..base import report, system
from ..base.errors import attempt
from ..native import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, NoReturn

_FORWARDED = "TERM INT HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU ABRT PWR URG".split()
_FROM_THE_KERNEL = 0x80  # si_code
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
# A scheduler signals a job's processes one after another.
_ONE_BY_ONE_SECONDS = 0.1


class Child:
    def __init__(self, execute: Callable[[], NoReturn]) -> None:
        self.pid = system.fork()
        if not self.pid:
            try:
                execute()
            finally:
                system._exit(_NOT_EXECUTABLE)

    def poll(self, ended: dict[int, int]) -> int | None:
        return ended.get(self.pid)

    def send_signal(self, number: int) -> None:
        attempt(system.kill, self.pid, number)


class Bystander:
    """An idle process in our group, with signals blocked. Nothing else tells a signal to us from one to the whole job.

    It is `cat`, so that it costs no memory, and `pkill -f fsshim` does not reach it.
    """

    def __init__(self) -> None:
        self._input, self._never_written = system.pipe()
        self._pid = self._start()
        self._received = 0

    def has_received(self, number: int) -> bool:
        """Each signal counts once."""
        bit = 1 << (number - 1)
        if self._pid and system.wait_until(lambda: (self._received | self._pending()) & bit, _ONE_BY_ONE_SECONDS):
            successor = self._start()
            self._received = (self._received | self._pending()) & ~bit
            self.end()
            self._pid = successor
            return True
        return False

    def end(self) -> None:
        if self._pid and attempt(system.waitpid, self._pid, os.WNOHANG) == (0, 0):
            system.kill(self._pid, _signal.SIGKILL)
            system.waitpid(self._pid, 0)

    def _start(self) -> int | None:
        streams = [(os.POSIX_SPAWN_DUP2, self._input, number) for number in range(3)]
        return attempt(system.posix_spawn, "/bin/cat", ["cat"], {}, file_actions=streams)

    def _pending(self) -> int:
        return int(processes.fields(f"/proc/{self._pid}/status").get("ShdPnd", "0")[0], 16)


def to_the_end(command: list[str], environment: dict[str, str], is_supervised: bool) -> int:
    """Return the status, which for a death by signal is the negated number."""
    named = [getattr(_signal, f"SIG{name}") for name in _FORWARDED if hasattr(_signal, f"SIG{name}")]
    real_time = range(getattr(_signal, "SIGRTMIN", 1), getattr(_signal, "SIGRTMAX", 0) + 1)
    # One that is ignored, as under nohup, stays so for the child too.
    awaited = {number for number in (*named, *real_time) if _signal.getsignal(number) != _signal.SIG_IGN}
    awaited.add(_signal.SIGCHLD)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    # All but Ctrl-C stay blocked afterwards, so that a second one does not cut the recovery short.
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, awaited)
    child: supervisor.Supervised | Child
    if is_supervised:
        from ..native import supervisor

        child = supervisor.Supervised(lambda: _execute(command, {**environment, "FSSHIM_NATIVE": "1"}, before))
    else:
        child = Child(lambda: _execute(command, environment, before))
    bystander = Bystander()
    while (status := child.poll(processes.reap())) is None:
        if hasattr(_signal, "sigwaitinfo"):
            number, code = _signal.sigwaitinfo(awaited)[:2]
        else:
            number, code = _signal.sigwait(awaited), 0
        # Ctrl-C reaches the whole foreground group.
        is_from_terminal = code == _FROM_THE_KERNEL and number in (_signal.SIGINT, _signal.SIGQUIT)
        if number == _signal.SIGCHLD:
            continue
        # Many trainers take a second signal for "quit without saving".
        if bystander.has_received(number) and attempt(system.getpgid, child.pid) == system.getpgrp():
            _signal.sigtimedwait({number}, 0)  # timeout(1) signals its child first, and then the group
        elif not is_from_terminal:
            child.send_signal(number)
    bystander.end()
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {_signal.SIGINT})
    return status


def _execute(command: list[str], environment: dict[str, str], blocked: set[int]) -> NoReturn:
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGINT):  # Python's own doing
        if number != _signal.SIGINT or _signal.getsignal(number) != _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        report.alarm(f"cannot run {command[0]}: {error.strerror}")
        system._exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)

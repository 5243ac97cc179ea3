"""Hearing that the job or a child of it has failed, and that the job has redirected its standard error."""

from __future__ import annotations

import _thread
import sys

from ..base import report, system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Mapping, Tuple

    from ..base.patcher import Function, Patcher

    # its words or its shell's text, its working directory, and its environment; None for the job's own
    Command = Tuple[Any, Any, "Mapping[Any, Any] | None"]


class ExitCall:
    """Where sys.exit was called, and while handling what. It keeps none of the job's objects alive."""

    def __init__(self, error: BaseException | None, status: object) -> None:
        self.error_type = error and type(error)
        words = [*(error.args if error else ()), getattr(error, "filename", None), status]
        self.text = " ".join(word for word in words if type(word) is str)
        # For each caller: its code, the instruction that led to the call, and the last one that it ran.
        self.callers: list[tuple[CodeType, int, int]] = []

    def was_final(self) -> bool:
        """False if a caller caught the exception, and then raised another or called something that did."""
        for code, at_call, at_end in self.callers:
            if at_end != at_call:
                from opcode import opname

                name, has_argument = opname[code.co_code[at_end]], code.co_code[at_end + 1]
                if name not in ("RERAISE", "END_FINALLY") and (name != "RAISE_VARARGS" or has_argument):
                    return False
        return True


class Heard:
    def __init__(self) -> None:
        self.failed_children: list[Command] = []
        self.exit: ExitCall | None = None

    def child_ended(self, command: Command, status: int | None) -> None:
        if status and -status not in (1, 2, 9, 13, 15):  # not SIGHUP, SIGINT, SIGKILL, SIGPIPE or SIGTERM
            self.failed_children = [command, *self.failed_children[:7]]  # the last few


heard = Heard()


class FailingExit:
    """Rides on a SystemExit. Exit handlers are not told the status, and the job may yet catch the exception."""

    def __init__(self, call: ExitCall, frame: Any) -> None:
        self._call = call
        self._frames = []  # the exception's traceback holds them for as long
        while frame:
            self._frames.append((frame, frame.f_lasti))
            frame = frame.f_back

    def __del__(self, sys: Any = sys) -> None:
        # Only the interpreter drops an exception with no Python code running, and then it exits.
        if not sys.is_finalizing() and sys._getframe().f_back is None and _is_main_thread() and not heard.exit:
            self._call.callers = [(frame.f_code, at_call, frame.f_lasti) for frame, at_call in self._frames]
            heard.exit = self._call

    def __reduce__(self) -> Any:
        return bool, ()


def apply(module: Any, patcher: Patcher) -> None:
    if module.__name__ == "subprocess":
        return _watch_children(module.Popen, patcher)
    if module.__name__.startswith("multiprocessing."):
        return _watch_workers(module.Popen, patcher)
    patcher.replace(sys, "exit", _exit)
    if site := sys.modules.get("_sitebuiltins"):  # the built-in exit and quit
        patcher.set(site.Quitter, "__call__", _exit(site.Quitter.__call__))
    patcher.replace(module, "system", _system)
    patcher.replace(module, "dup2", _dup2)


def _exit(original: Function) -> Function:
    def exit(*args: Any, **options: Any) -> None:
        handled = sys.exc_info()[1]
        try:
            original(*args, **options)
        except SystemExit as leaving:
            if leaving.code is not None and not (isinstance(leaving.code, int) and leaving.code % 256 == 0):
                vars(leaving)["_fsshim"] = FailingExit(ExitCall(handled, leaving.code), sys._getframe(1))
            raise

    return exit


def _is_main_thread() -> bool:
    return sys.platform != "linux" or _thread.get_native_id() == system.getpid()


def _system(original: Function) -> Function:
    def run(command: Any) -> Any:
        status = original(command)
        heard.child_ended((command, None, None), status >> 8 or -(status & 0x7F))
        return status

    return run


def _watch_children(popen: Any, patcher: Patcher) -> None:
    # Popen.__del__ can run at shutdown, when this module's names are gone.
    start, settle, ended = popen._execute_child, popen._handle_exitstatus, heard.child_ended

    def _execute_child(self: Any, *args: Any, **options: Any) -> Any:
        self._fsshim_command = (self.args, *(*args[5:7], None, None)[:2])
        return start(self, *args, **options)

    def _handle_exitstatus(self: Any, *args: Any, **options: Any) -> None:
        settle(self, *args, **options)
        if hasattr(self, "_fsshim_command"):
            ended(self._fsshim_command, self.returncode)

    patcher.set(popen, "_execute_child", _execute_child)
    patcher.set(popen, "_handle_exitstatus", _handle_exitstatus)


def _watch_workers(popen: Any, patcher: Patcher) -> None:
    original = popen.poll

    def poll(self: Any, *args: Any, **options: Any) -> Any:
        was_running = self.returncode is None
        status = original(self, *args, **options)
        if status and was_running and heard is not None:  # at shutdown, this module's names are gone
            heard.child_ended(([sys.executable, *sys.argv], None, None), status)
        return status

    patcher.set(popen, "poll", poll)


def _dup2(original: Function) -> Function:
    def dup2(fd: int, fd2: int, inheritable: bool = True) -> Any:
        result = original(fd, fd2, inheritable)
        if fd2 == 2:
            report.adopt_stderr()
        return result

    return dup2

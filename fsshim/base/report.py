"""What fsshim says: single lines on stderr, and errors that explain themselves."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import os
import sys
from stat import S_ISCHR, S_ISREG, S_ISSOCK

from . import settings
from .capabilities import CAPABILITIES
from .errors import attempt, ignoring

if os.name == "posix":
    from . import system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    class Log(Protocol):
        """The site's log, which activation sets up if there is one."""

        def write(self, outcome: str, path: str, kind: str, text: str, library: str | None) -> None: ...

        def job_failed(self, has_children: bool) -> None: ...


# What a record in the site's log says happened.
CURED, WOULD_CURE, FAILED, UNPUBLISHED, PUBLISHED = "cured", "would-cure", "failed", "unpublished", "published"
# How long a line waits for room in a pipe, a socket or a terminal, before it is dropped.
_READER_SECONDS = 0.25


class _State:
    def __init__(self) -> None:
        # (subject, kind) -> what was said about it
        self.said: dict[tuple[str, str], str] = {}
        # The file that was given as standard error, by device and inode.
        self.stderr: tuple[int, int] | None = None
        self.log: Log | None = None


state = _State()


def alarm(text: str) -> None:
    """Say something that no log level hides, because data or exclusion is at stake."""
    write(f"fsshim: {text}\n")


def write(text: str) -> None:
    """It bypasses sys.stderr, which may be the job's own object, with a lock and a file on the mount."""
    line = text.encode(sys.getfilesystemencoding(), "backslashreplace")
    if os.name != "posix":
        attempt(os.write, 2, line)
    elif (found := attempt(system.fstat, 2)) and _is_still_stderr(found):
        with ignoring():
            _write_without_signals(line, found.st_mode)


def terminal_columns() -> int | None:
    """The width of standard error, if that is a terminal."""
    size = attempt(os.get_terminal_size, 2)
    return size and (size.columns or 160)


def adopt_stderr() -> None:
    """Descriptor 2 is as the job was started with it, or the job has just redirected it on purpose."""
    found = attempt(system.fstat, 2)
    state.stderr = found and (found.st_dev, found.st_ino)


def _is_still_stderr(found: os.stat_result) -> bool:
    """Once descriptor 2 is closed, the next file or socket that is opened gets its number."""
    if not attempt(system.get_inheritable, 2):
        return False
    output, file = attempt(system.fstat, 1), (found.st_dev, found.st_ino)
    is_terminal = S_ISCHR(found.st_mode) and system.isatty(2)
    return file == state.stderr or is_terminal or (output is not None and file == (output.st_dev, output.st_ino))


def _write_without_signals(line: bytes, mode: int) -> None:
    """A pipe with no reader would kill the job, and a terminal can stop one that is in the background."""
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    was_pending = _signal.SIGPIPE in _signal.sigpending()
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, (_signal.SIGPIPE, _signal.SIGTTOU))
        for _ in system.attempts(_READER_SECONDS):
            try:
                line = line[_write_without_waiting(line, mode) :]
            except BlockingIOError:
                continue
            if not line:
                break
    finally:
        try:
            if not was_pending and _signal.SIGPIPE in _signal.sigpending():
                _signal.sigwait([_signal.SIGPIPE])
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def _write_without_waiting(line: bytes, mode: int) -> int:
    """O_NONBLOCK would reach everybody who shares the descriptor, so it is set on a new one."""
    if S_ISSOCK(mode) and hasattr(os, "RWF_NOWAIT"):
        return system.pwritev(2, [line], -1, os.RWF_NOWAIT)
    if not S_ISREG(mode):
        own = None
        try:
            own = system.open("/proc/self/fd/2", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            return system.write(own, line)
        except OSError as error:
            if own is not None or error.errno is None:
                raise
        finally:
            if own is not None:
                system.close(own)
    return system.write(2, line)


if os.name == "posix" and sys.__stderr__:
    adopt_stderr()


def warn(text: str) -> None:
    if not is_quiet():
        alarm(text)


def debug(text: str) -> None:
    if settings.current().log == "debug":
        alarm(text)


def notice(subject: str, kind: str, text: str) -> None:
    """Warn once for each subject and kind."""
    if (subject, kind) not in state.said:
        state.said[subject, kind] = text
        warn(f"{subject} {text}")


def fallback(mount_point: str, kind: str, text: str) -> None:
    """A fallback is serving a call. Say so once, and tell the site's log."""
    notice(mount_point, kind, text)
    record(CURED, mount_point, kind, text)


def record(outcome: str, path: str, kind: str = "publish", text: str = "", library: str | None = None) -> None:
    """Tell the site's log alone. `path` may be a mount point. The library is found from the stack, unless given."""
    if state.log:
        state.log.write(outcome, path, kind, text, library)


def lacking(capabilities: list[str]) -> str:
    return "does not support " + ", ".join(CAPABILITIES[name] for name in capabilities)


def error(number: int, explanation: str, path: object = None) -> OSError:
    """An OSError of the usual subclass for `number`, with the usual text first."""
    text = f"{os.strerror(number)} (fsshim: {explanation})"
    return OSError(number, text) if path is None else OSError(number, text, path)


def explained(original: OSError, explanation: str) -> OSError:
    """Add an explanation to an error, keeping its type, number and file names."""
    original.strerror = f"{original.strerror} (fsshim: {explanation})"
    return original


class naming:
    """Gives errors from the block the caller's own file names, in place of the real paths used inside."""

    def __init__(self, *paths: settings.AnyPath) -> None:
        self._paths = paths

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno and self._paths:
            for attribute, path in zip(("filename", "filename2"), self._paths):
                setattr(error, attribute, os.fspath(path))


def is_quiet() -> bool:
    return settings.current().log == "quiet"


def command(*words: str) -> str:
    """An fsshim command to paste into a shell, whatever the paths in it contain."""
    plain = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-")
    quoted = (word if set(word) <= plain else "'" + word.replace("'", "'\\''") + "'" for word in words)
    return " ".join(["fsshim", *quoted])

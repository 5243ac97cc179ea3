"""What fsshim says: single lines on stderr, and errors that explain themselves."""

from __future__ import annotations

import os
import sys
from stat import S_ISREG

from . import settings
from .errors import attempt

_lstat = os.lstat  # before it is patched
# (mount point, kind of fallback) -> what was said about it
fallbacks: dict[tuple[str, str], str] = {}


def alarm(text: str) -> None:
    """Say something that no log level hides, because data or exclusion is at stake.

    It bypasses sys.stderr, which may be the job's own object, with a lock and a file on the mount.
    """
    if _is_still_stderr():
        attempt(os.write, 2, f"fsshim: {text}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


def _is_still_stderr() -> bool:
    """Once descriptor 2 is closed, the next file that is opened gets its number."""
    found = _file_at(2)
    if found is None or found == _first_stderr or not attempt(os.get_inheritable, 2):
        return found is not None and found == _first_stderr
    # C code leaves its data files inheritable too, but reads them as well.
    link = attempt(_lstat, "/proc/self/fd/2")
    return found == _file_at(1) or not found[0] or (link is not None and not link.st_mode & 0o400)


def _file_at(descriptor: int) -> tuple[bool, int, int] | None:
    found = attempt(os.fstat, descriptor)
    return found and (S_ISREG(found.st_mode), found.st_dev, found.st_ino)


_first_stderr = _file_at(2) if sys.__stderr__ else None


def warn(text: str) -> None:
    if not is_quiet():
        alarm(text)


def debug(text: str) -> None:
    if settings.current().log == "debug":
        alarm(text)


def fallback(mount_point: str, kind: str, text: str) -> None:
    """Announce a fallback, once per mount and kind."""
    if (mount_point, kind) not in fallbacks:
        fallbacks[mount_point, kind] = text
        warn(f"{mount_point} {text}")


def lacking(capabilities: list[str]) -> str:
    return "does not support " + ", ".join(settings.CAPABILITIES[name] for name in capabilities)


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

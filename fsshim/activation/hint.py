"""The line that suggests `fsshim run --native` to a job that has died with an error."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any, Iterator

from ..base import report, system
from ..base.errors import attempt
from ..base.pathnames import dirname, join
from ..filesystem import mounts, probe, supervision
from .libraries import UNPATCHED

# Native libraries have their own exceptions, but quote the system's words or its number.
_REFUSALS = [
    words.lower()
    for number in (*probe.UNSUPPORTED, errno.ENODEV)
    for words in (os.strerror(number), f"os error {number})")
] + ["not supported"]
_LONGEST_PATH = 4096


def suggest_native() -> None:
    error, traceback = sys.last_value, sys.last_traceback
    writers = [each for each in UNPATCHED if sys.modules.keys() & each.modules.keys()]
    if not writers or not isinstance(error, Exception) or not _reached_the_top(traceback):
        return
    if supervision.is_supervised() or os.environ.get("FSSHIM_NATIVE") or report.is_quiet():
        return
    text = " ".join(map(str, _with_causes(error)))
    # A probe writes. It is for a job that was refused something, not for one that only read and then failed.
    was_refused = any(words in text.lower() for words in _REFUSALS)
    needs = list(dict.fromkeys(name for each in writers for name in each.needs.split() if name != "unlink"))
    for path in _places(text, traceback):
        lacks = [name for name in needs if probe.known(path, name) is False]
        if was_refused and not lacks:
            lacks = probe.missing(path, *needs)
        if lacks:
            names = " and ".join(each.name for each in writers if set(each.needs.split()) & set(lacks))
            return report.warn(
                f"{mounts.label(path)} {report.lacking(lacks)}, and no patch reaches the native code of "
                f"{names}; if that is why the job failed, start it with `fsshim run --native -- COMMAND`"
            )


def _reached_the_top(traceback: Any) -> bool:
    """Shells and test runners also leave the last error that they caught in `sys`."""
    is_main = traceback is not None and traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return is_main and not hasattr(sys, "ps1")


def _with_causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _places(text: str, traceback: Any) -> Iterator[str]:
    """A real path on each doubtful mount that the job was given or has used, the likeliest first."""
    seen = set()
    for name in dict.fromkeys(_names(text, traceback)):
        path = os.path.normpath(join(attempt(system.getcwd) or "/", name.replace("file://", "", 1)))
        while "\0" not in path and path != "/" and not system.access(dirname(path), os.F_OK):
            path = dirname(path)
        found = mounts.locate(path, for_locks=True)
        if found and mounts.mount_of(found).point not in seen:
            seen.add(mounts.mount_of(found).point)
            yield join(found, "file") if mounts.is_folder(found) else found


def _names(text: str, traceback: Any) -> Iterator[str]:
    for mount in list(mounts.table().values()):
        if not mount.local and f"{mount.point}/" in text:
            yield mount.point + text.partition(mount.point)[2].split()[0].rstrip("\"':,")
    values: list[Any] = [argument.rpartition("=")[2] for argument in sys.argv[1:]]
    while traceback:
        values += [*traceback.tb_frame.f_locals.values(), *traceback.tb_frame.f_code.co_consts]
        traceback = traceback.tb_next
    values += [attempt(mounts.descriptor_path, int(fd)) for fd in attempt(system.listdir, "/proc/self/fd") or ()]
    values += [real for _, real in list(mounts.folders.values())]
    for value in values:
        name = str(value) if type(value).__name__.endswith("Path") else value
        if isinstance(name, str) and 0 < len(name) < _LONGEST_PATH and name.isprintable():
            yield name
    yield "."

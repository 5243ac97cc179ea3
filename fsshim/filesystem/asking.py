"""The job's side of a probe: it starts the prober and waits for the answers."""

from __future__ import annotations

import errno
import marshal
import sys

from ..base import late, report, system
from ..base.errors import ignoring
from . import kinds, launching, mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import prober
    from .prober import Finding
else:
    prober = late.Module(f"{__package__}.prober")

_PROBE_SECONDS = 40.0
_HOME = __file__.rsplit("/", 3)[0]
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__package__}.prober import main; main(*sys.argv[2:])"


def ask(path: str, names: list[str]) -> dict[str, Finding]:
    """Lock calls can hang past any signal, so they are only ever tried in another process."""
    on_locks = [name for name in names if name.startswith(("flock", "fcntl"))]
    kind = kinds.kind_of(mounts.mount_of(path))
    needs_process = on_locks and not kind.any_close_ends_upload
    if needs_process or not launching.would_end_an_upload():
        with ignoring():
            if found := _in_another_process(path, names, " ".join(kind.known)):
                return found
    found = dict.fromkeys(names, (None, "no process could be started to try it"))
    others = [name for name in names if name not in on_locks]
    if others and launching.load_if_possible(prober):
        found.update(prober.probe_folder(path, others, list(kind.known), prober.run_here))
    return found


def _in_another_process(path: str, names: list[str], known: str) -> dict[str, Finding] | None:
    options = ["-I", "-S", *["-B"] * sys.dont_write_bytecode]
    reading, writing = system.pipe()
    try:
        try:
            launching.start_detached([*options, "-c", _PROGRAM, _HOME, path, known, *names], {1: writing})
        finally:
            system.close(writing)
        text = _receive(reading)
    finally:
        system.close(reading)
    if text is None:
        report.fallback(mounts.label(path), "probe", "did not answer the probe in time; calls stay native")
        return dict.fromkeys(names, (None, "no answer in time"))
    return marshal.loads(text) if text else None


def _receive(pipe: int) -> bytes | None:
    """The prober's one write. Not by select, in which gevent would run a greenlet that then waits for this one."""
    system.set_blocking(pipe, False)
    started = system.now()
    while (waited := system.now() - started) < _PROBE_SECONDS:
        with ignoring(errno.EAGAIN):
            return system.read(pipe, 1 << 16)
        system.sleep(min(0.001 + waited / 50, 0.05))
    return None

"""The job's side of a probe: it starts the prober and waits for the answers."""

from __future__ import annotations

import errno
import marshal
import sys

from ..base import late, report, system
from ..base.errors import ignoring
from . import kinds, launching, mounts
from .answers import Answer
from .quirks import Quirk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from . import prober
else:
    prober = late.Module(f"{__package__}.prober")

_PROBE_SECONDS = 40.0
# How long a lock call may go unanswered, while the mount answers others, before it counts as one that never returns.
_HANG_SECONDS, _HANG_SECONDS_AFTER_RESTART = 10.0, 100.0
_HOME = __file__.rsplit("/", 3)[0]
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__package__}.prober import main; main(sys.argv[2])"


def ask(path: str, names: list[str]) -> dict[str, Answer]:
    """`path` is a folder to write in, or a file to try locks on."""
    kind = kinds.kind_of(mounts.mount_of(path))
    terms: dict[str, Any] = {
        "needless": [*kind.known, *kind.untested, *(name for group in kind.missing_together for name in group[1:])],
        "hang_seconds": _HANG_SECONDS_AFTER_RESTART if Quirk.LOCKS_WAIT_AFTER_RESTART in kind.quirks else _HANG_SECONDS,
        "may_list": Quirk.LISTING_ASKS_FOR_EACH_FILE not in kind.quirks,
        "locks_should_work": kinds.CLUSTER in (kind.flock, kind.fcntl),
    }
    found = None
    if not launching.would_end_an_upload():
        with ignoring():
            found = _in_another_process(path, names, terms)
    # Never on a file of the job's, whose locks a close would end, and no lock that could keep the job from exiting.
    if found is None and not sys.is_finalizing() and mounts.is_folder(path) and launching.load_if_possible(prober):
        may_hang = Quirk.LOCKS_WAIT_AFTER_RESTART in kind.quirks or Quirk.LOCKS_NEVER_HANG in kind.quirks
        safe = [name for name in names if not (may_hang and name.startswith(("flock", "fcntl")))]
        found = prober.Prober(**terms, may_fork=False).probe(path, safe) if safe else None
    answers = dict.fromkeys(names, Answer(None, "the probe gave no answer"))
    answers.update({name: Answer(**finding) for name, finding in (found or {}).items()})
    if Quirk.LOCKS_NEVER_HANG in kind.quirks:
        answers.update({name: Answer(True, "slow to answer") for name in answers if answers[name].hangs})
    return answers


def _in_another_process(path: str, names: list[str], terms: dict[str, Any]) -> dict[str, Any] | None:
    """None if it did not start."""
    options = ["-I", "-S", *["-B"] * sys.dont_write_bytecode]
    request = marshal.dumps((str(path), names, terms)).hex()
    reading, writing = system.pipe()
    try:
        try:
            launching.start_detached([*options, "-c", _PROGRAM, _HOME, request], {1: writing})
        finally:
            system.close(writing)
        # Not by select, in which gevent would run a greenlet that then waits for this one.
        system.set_blocking(reading, False)
        for waited in system.attempts(_PROBE_SECONDS + terms["hang_seconds"], longest_pause=0.005):
            with ignoring(errno.EAGAIN):
                text = system.read(reading, 1 << 16)
                return marshal.loads(text) if text else None
            if waited > 2 * _HANG_SECONDS:
                advice = "if its locks never answer, FSSHIM_ASSUME with no-flock,no-fcntl spares the wait"
                report.notice(mounts.label(path), "slow probe", f"is slow to answer the probe; {advice}")
    finally:
        system.close(reading)
    report.notice(mounts.label(path), "probe", "did not answer the probe in time; calls stay native")
    return {}

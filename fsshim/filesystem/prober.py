"""The probe's own program. It runs checks in a hidden folder, and removes that again.

A call on a mount can hang beyond the reach of any signal, and a thread stuck in one would keep the job from
exiting. So each check runs in a process that nobody has to wait for. The job waits for this module's imports,
so they are few.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import errno
import marshal
import os
import select

from ..base import runtime, system
from ..base.capabilities import HANGS
from ..base.errors import attempt, ignoring, is_failed_call
from ..base.pathnames import dirname, join
from . import checks, lock_checks, mounts, specimens, supervision

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Dict, List, Optional, Tuple

    Check = Callable[[str], object]
    # whether it works (None: could not test), and a remark
    Finding = Tuple[Optional[bool], Optional[str]]
    Runner = Callable[[str, List[str]], Dict[str, Finding]]

# Made only where they can be deleted: a program that copies the folder would hang on one.
_SPECIAL_FILES = ("socket", "fifo")
_CHECK_SECONDS = 15
_ANSWERS = "answers-v2.json"
# These say something about the moment, and nothing about the mount. Rights explain no refusal in our own folder.
_CIRCUMSTANCES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ENOTCONN, errno.ETIMEDOUT)


def main(path: str, known: str, *names: str) -> None:
    """`path` is a folder to write in, or a file to try locks on. The findings go to stdout in one write."""
    supervision.mark([])  # or a supervisor would wait for this very probe before it served a lock
    system.umask(system.umask(0) & 0o077)
    if mounts.is_folder(path):
        found = probe_folder(path, list(names), known.split(), run_apart)
    else:
        found = _collect({name: _start(lock_checks.ON_EXISTING[name], path) for name in names})
    system.write(1, marshal.dumps(found))
    system._exit(0)


def probe_folder(folder: str, names: list[str], known: list[str], run: Runner) -> dict[str, Finding]:
    earlier = _findings_left_in(folder)
    if earlier.keys() >= set(names):
        return earlier
    own = join(folder, mounts.PROBE_PREFIX + system.urandom(8).hex())
    found: dict[str, Finding] = {}
    try:
        made = _try(specimens.make_folder, own)
        if not made[0]:
            return dict.fromkeys(names, made)
        found.update(run(own, [name for name in names if name not in ("unlink", *_SPECIAL_FILES)]))
        # A check that hung, or was stopped, may still have its file open.
        ended = [name for name, (works, remark) in found.items() if works is not None and remark != HANGS]
        found["unlink"] = _try(lambda own: _delete_a_file(own, ended), own)
        if found["unlink"][0] is False:
            # A folder that cannot be removed is made once, so it has to answer every open question.
            found.update(dict.fromkeys(_SPECIAL_FILES, (None, "one could not be deleted again")))
            found.update(run(own, [name for name in checks.CHECKS if name not in found and name not in known]))
            attempt(_leave_findings, own, found)
        else:
            found.update(run(own, [name for name in names if name in _SPECIAL_FILES]))
        return found
    finally:
        deletes = found.get("unlink", (None,))[0]
        if deletes is not False:
            _remove(own)
        if deletes:
            _restore(folder)


def run_apart(folder: str, names: list[str]) -> dict[str, Finding]:
    return _collect({name: _start(checks.CHECKS[name], join(folder, name)) for name in names})


def run_here(folder: str, names: list[str]) -> dict[str, Finding]:
    """For a job that cannot start a process."""
    return {name: _try(checks.CHECKS[name], join(folder, name)) for name in names if name not in lock_checks.CHECKS}


def _try(check: Check, path: str) -> Finding:
    try:
        remark = check(path)
        return True, remark if isinstance(remark, str) else None
    except specimens.Untestable as reason:
        return None, str(reason)
    except specimens.Unsupported as reason:
        return False, str(reason)
    except OSError as error:
        if not is_failed_call(error):
            raise
        return None if error.errno in _CIRCUMSTANCES else False, f"errno {error.errno}, {error.strerror}"


def _start(check: Check, path: str) -> tuple[int, int]:
    """The process that runs a check, and the pipe that its finding comes through."""
    reading, writing = system.pipe()
    worker = system.fork()
    if worker == 0:
        try:
            system.dup2(writing, 1)
            system.write(1, marshal.dumps(_try(check, path)))
        finally:
            system._exit(0)
    system.close(writing)
    return worker, reading


def _collect(workers: dict[str, tuple[int, int]]) -> dict[str, Finding]:
    deadline = system.now() + _CHECK_SECONDS
    return {name: _await(worker, reading, deadline) for name, (worker, reading) in workers.items()}


def _await(worker: int, reading: int, deadline: float) -> Finding:
    while not select.select([reading], [], [], 0.1)[0]:
        if _is_dying(worker):
            return False, HANGS
        if system.now() > deadline:
            system.kill(worker, _signal.SIGKILL)
            return None, "no answer in time"
    text = system.read(reading, 4096)
    status = system.waitpid(worker, 0)[1]  # its files are closed only once it is gone
    if text:
        works, remark = marshal.loads(text)
        return works, remark
    if os.WIFSIGNALED(status) and os.WTERMSIG(status) == _signal.SIGALRM:
        return False, HANGS
    return None, "the check crashed"


def _is_dying(worker: int) -> bool:
    """Whether the alarm around a lock call has gone off in a process that is too stuck to die."""
    lines = (attempt(mounts.read_file, f"/proc/{worker}/status") or b"").splitlines()
    pending = [int(line.split()[1], 16) for line in lines if line.startswith((b"SigPnd", b"ShdPnd"))]
    return any(mask >> (_signal.SIGALRM - 1) & 1 for mask in pending)


def _delete_a_file(folder: str, names: list[str]) -> None:
    """One that those checks left, if there is any."""
    with specimens.preparing():
        entries = list(system.scandir(folder)) if names else []
        left = [entry for entry in entries if entry.name.replace("-2", "") in names and entry.is_file()]
    path = left[0].path if left else specimens.store(join(folder, "unlink"))
    # libfuse may have yet to hear of the close.
    if not specimens.soon(lambda: _delete(path)):
        _delete(path)


def _delete(path: str, call: Callable[[str], None] = system.unlink) -> bool:
    with ignoring(errno.ENOENT):
        call(path)
    return True


def _leave_findings(folder: str, found: dict[str, Finding]) -> None:
    if json := runtime.load("json"):
        with specimens.opened(join(folder, _ANSWERS), os.O_WRONLY | os.O_CREAT) as file:
            system.write(file, json.dumps(found).encode())


def _findings_left_in(folder: str) -> dict[str, Finding]:
    """What a probe of this user found that could not clear up, as long as that is still so."""
    with ignoring(), system.scandir(folder) as entries:
        for _, entry in zip(range(1000), entries):  # object stores list dot files first
            path = join(entry.path, _ANSWERS)
            if entry.name.startswith(mounts.PROBE_PREFIX) and _is_ours(entry.path) and _is_ours(path):
                if not attempt(_delete, path):
                    return _parse(mounts.read_file(path))
                _remove(entry.path)
    return {}


def _is_ours(path: str) -> bool:
    """A link is not, since everyone may write it."""
    status = attempt(system.lstat, path)
    return status is not None and status.st_uid == system.geteuid() and not status.st_mode & 0o022


def _parse(text: bytes) -> dict[str, Finding]:
    try:
        return {name: (works, remark) for name, (works, remark) in runtime.load("json").loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        return {}


def _remove(folder: str) -> None:
    for pause in (0.005, 0.05, 0.25, 0.5):  # a file may still be finishing
        if _remove_tree(folder):
            return
        system.sleep(pause)


def _remove_tree(folder: str) -> bool:
    with ignoring():
        for entry in list(system.scandir(folder)):
            _remove_tree(entry.path) if entry.is_dir(follow_symlinks=False) else attempt(system.unlink, entry.path)
    return bool(attempt(_delete, folder, system.rmdir))


def _restore(folder: str) -> None:
    """On some mounts a folder goes with the last file in it, even the job's new and empty one."""
    mounts.refresh(folder)
    if not system.access(folder, os.F_OK):
        _restore(dirname(folder))
        attempt(system.mkdir, folder)

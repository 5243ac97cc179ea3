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

from ..base import late, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname, join
from . import checks, findings, lock_checks, mounts, own_checks, specimens, supervision

TYPE_CHECKING = False
if TYPE_CHECKING:
    import json
    from typing import Callable

    from .findings import Finding
else:
    json = late.Module("json")

# Made only where they can be deleted: a program that copies the folder would hang on one.
_SPECIAL_FILES = ("socket", "fifo")
_CHECK_SECONDS = 15
_ANSWERS = "answers-v3.json"


def main(request: str) -> None:
    """The findings go to stdout in one write."""
    supervision.mark([])  # or a supervisor would wait for this very probe before it served a lock
    system.umask(system.umask(0) & 0o077)
    path, names, terms = marshal.loads(bytes.fromhex(request))
    system.write(1, marshal.dumps(Prober(**terms, may_fork=True).probe(path, names)))
    system._exit(0)


class Prober:
    """Its terms come from the mount's kind. The checks in `needless` are run only when they are asked for."""

    def __init__(
        self, needless: list[str], hang_seconds: float, locks_should_work: bool, may_list: bool, may_fork: bool
    ) -> None:
        self._needless, self._may_list, self._may_fork = needless, may_list, may_fork
        self._hang_seconds, self._locks_should_work = hang_seconds, locks_should_work

    def probe(self, path: str, names: list[str]) -> dict[str, Finding]:
        """`path` is a folder to write in, or a file to try locks on."""
        if not mounts.is_folder(path):
            return self._run(names, lambda name: self._find_on_file(name, path))
        earlier = _findings_left_in(path) if self._may_list else {}
        if earlier.keys() >= set(names):
            return earlier
        own = join(path, mounts.PROBE_PREFIX + system.urandom(8).hex())
        found: dict[str, Finding] = {}
        try:
            made = findings.find(lambda _: specimens.make_folder(own), own)
            if not made["works"]:
                return dict.fromkeys(names, made)
            self._probe_in(own, names, found)
            return found
        finally:
            deletes = found.get("unlink", {}).get("works")
            if deletes is not False:
                _remove(own)
            if deletes:
                _restore(path)

    def _probe_in(self, own: str, names: list[str], found: dict[str, Finding]) -> None:
        def run(names: list[str]) -> None:
            found.update(self._run(names, lambda name: self._find(name, join(own, name))))

        run([name for name in names if name not in ("unlink", *_SPECIAL_FILES)])
        # A check that hung, or was stopped, may still have its file open.
        ended = [name for name, finding in found.items() if finding["works"] is not None and not finding.get("hangs")]
        found["unlink"] = findings.find(lambda path: _delete_a_file(path, ended), join(own, "unlink"))
        if found["unlink"]["works"] is False:
            # A folder that cannot be removed is made once, so it has to answer every open question.
            found.update(dict.fromkeys(_SPECIAL_FILES, findings.untestable("one could not be deleted again")))
            run([name for name in (*lock_checks.NAMES, *checks.CHECKS) if name not in (*found, *self._needless)])
            attempt(_leave_findings, own, found)
        else:
            run([name for name in names if name in _SPECIAL_FILES])

    def _find(self, name: str, path: str) -> Finding:
        if name not in lock_checks.NAMES:
            return findings.find({**checks.CHECKS, **own_checks.CHECKS}[name], path)
        check = lock_checks.LockCheck(name, self._hang_seconds, self._may_fork)
        # NFS is meant to refuse some open modes.
        return findings.find_for_locks(check.on_new_file, path, self._locks_should_work and name != "flock-any-mode")

    def _find_on_file(self, name: str, path: str) -> Finding:
        check = lock_checks.LockCheck(name, self._hang_seconds, self._may_fork)
        return findings.find_for_locks(lambda _: check.on_existing_file(path), path, self._locks_should_work)

    def _run(self, names: list[str], find: Callable[[str], Finding]) -> dict[str, Finding]:
        if not self._may_fork:
            return {name: find(name) for name in names}
        deadline = system.now() + _CHECK_SECONDS + self._hang_seconds
        workers = {name: _start(find, name) for name in names}
        return {name: _await(worker, reading, deadline) for name, (worker, reading) in workers.items()}


def _start(find: Callable[[str], Finding], name: str) -> tuple[int, int]:
    """The process that runs a check, and the pipe that its finding comes through."""
    reading, writing = system.pipe()
    worker = system.fork()
    if worker == 0:
        try:
            system.dup2(writing, 1)
            system.write(1, marshal.dumps(find(name)))
        finally:
            system._exit(0)
    system.close(writing)
    return worker, reading


def _await(worker: int, reading: int, deadline: float) -> Finding:
    if not select.select([reading], [], [], max(deadline - system.now(), 0))[0]:
        system.kill(worker, _signal.SIGKILL)
        return findings.untestable("no answer in time")
    text = system.read(reading, 4096)
    finding = marshal.loads(text) if text else findings.untestable("the check crashed")
    if not finding.get("hangs"):
        system.waitpid(worker, 0)  # its files are closed only once it is gone
    return finding


def _delete_a_file(path: str, checked: list[str]) -> None:
    """The first try takes a file that those checks left, if there is any."""
    with specimens.preparing():
        entries = list(system.scandir(dirname(path))) if checked and path.endswith("/unlink") else []
        left = [entry for entry in entries if entry.name.replace("-2", "") in checked and entry.is_file()]
    path = left[0].path if left else specimens.store(path)
    # libfuse may have yet to hear of the close.
    if not specimens.soon(lambda: _delete(path)):
        _delete(path)


def _delete(path: str, call: Callable[[str], None] = system.unlink) -> bool:
    with ignoring(errno.ENOENT):
        call(path)
    return True


def _leave_findings(folder: str, found: dict[str, Finding]) -> None:
    if late.load(json):
        with specimens.opened(join(folder, _ANSWERS), os.O_WRONLY | os.O_CREAT) as file:
            system.write(file, json.dumps(found).encode())


def _findings_left_in(folder: str) -> dict[str, Finding]:
    """What this user's probes found that could not clear up, as long as that is still so."""
    found: dict[str, Finding] = {}
    with ignoring(), system.scandir(folder) as entries:
        for _, entry in zip(range(1000), entries):  # object stores list dot files first
            path = join(entry.path, _ANSWERS)
            if entry.name.startswith(mounts.PROBE_PREFIX) and _is_ours(entry.path) and _is_ours(path):
                if attempt(_delete, path):
                    _remove(entry.path)
                else:
                    found.update(_parse(mounts.read_file(path)))
    return found


def _is_ours(path: str) -> bool:
    """A link is not, since everyone may write it."""
    status = attempt(system.lstat, path)
    return status is not None and status.st_uid == system.geteuid() and not status.st_mode & 0o022


def _parse(text: bytes) -> dict[str, Finding]:
    try:
        found = json.loads(text) if late.load(json) else {}
        return {name: dict(finding, works=finding["works"]) for name, finding in found.items()}
    except (ValueError, TypeError, AttributeError, KeyError):
        return {}


def _remove(folder: str) -> None:
    system.wait_until(lambda: _remove_tree(folder), 1, longest_pause=0.5)  # a file may still be finishing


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

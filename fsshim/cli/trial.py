"""A trial of a folder's locks by several hosts at once, in which no clock takes part.

In each round everybody tries every lock once, and keeps what it got until all have said that they tried.
So two grants in one round are an overlap, however late the news of it arrives.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
from typing import Callable, NamedTuple

from .. import locks
from ..base import report, settings, system
from ..base.errors import attempt, ignoring
from ..calls import locking
from ..filesystem import hidden, host, kinds, mounts, probe, scratch
from ..locks import caches, choice, redis, redis_client

ROUNDS = 10
LOCKS = tuple((whose, family) for whose in ("kernel", "fsshim") for family in (locks.FLOCK, locks.FCNTL))
GRANTED, BUSY, FAILED = "g", "b", "f"

_FOLDER = mounts.HIDDEN_PREFIX + "-verify"
# It starts once nobody new has come for this long, or everybody that the launcher started is there.
_QUIET_SECONDS = 3.0
_PATIENCE_SECONDS = 90.0  # NFS shows a new name within 60 s
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE")


class Result(NamedTuple):
    processes: int
    hosts: int
    # (whose, family) -> for each round, everybody's outcome
    rounds: dict[tuple[str, str], list[str]]


class Board:
    """Names that every member sees sooner or later: files, or on Redis where the mount's caches would hide those."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        url = settings.current().locks
        self._send = functools.partial(redis_client.send, url, folder) if url.startswith("redis") else None
        self._key = redis.keys_for(folder, "verify")[0]

    def write(self, *words: object) -> None:
        name = ".".join(map(str, words))
        if self._send:
            self._send("SADD", self._key, name)
            self._send("EXPIRE", self._key, int(2 * _PATIENCE_SECONDS))
            return
        descriptor = system.open(os.path.join(self._folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            system.write(descriptor, b"\n")
        finally:
            system.close(descriptor)

    def read(self, topic: str) -> list[list[str]]:
        if self._send:
            names = [name.decode() for name in self._send("SMEMBERS", self._key)]
        elif caches.can_renew_listing(self._folder):
            names = attempt(caches.list_afresh, self._folder) or []
        else:
            names = hidden.names_in(self._folder)
        return [name.split(".")[1:] for name in names if name.startswith(f"{topic}.")]

    def clear(self) -> None:
        if self._send:
            self._send("DEL", self._key)
        for _ in system.attempts(1):  # a file that another member has just closed may keep its name for a moment
            with ignoring():
                return scratch.remove_tree(self._folder)


def run(path: str) -> Result:
    system.close(system.open(path, os.O_DIRECTORY))  # a wrong path is reported by the name that was given
    folder = os.path.join(mounts.real_path(path), _FOLDER)
    if probe.missing(folder, "unlink"):
        raise report.error(errno.EPERM, "this mount cannot delete the files that the trial needs", path)
    with contextlib.suppress(FileExistsError):
        hidden.make_shared_folder(folder)
    board, me = Board(folder), f"{host.identity()}-{host.new_token()}"
    try:
        members = _meet(board, me)
        rounds: dict[tuple[str, str], list[str]] = {lock: [] for lock in LOCKS}
        for number in range(ROUNDS):
            with contextlib.ExitStack() as held:
                outcomes = "".join(_try(folder, *lock, held) for lock in LOCKS)
                everybody = _exchange(board, f"tried{number}", me, outcomes, members)
            for index, lock in enumerate(LOCKS):
                rounds[lock].append("".join(outcomes[index] for outcomes in everybody))
            _exchange(board, f"released{number}", me, "", members)
        board.write("done", me)
    except BaseException:
        with ignoring():
            board.clear()
        raise
    if members <= {member for member, *_ in board.read("done")}:
        board.clear()
    return Result(len(members), len({member.partition("-")[0] for member in members}), rounds)


def _meet(board: Board, me: str) -> set[str]:
    """Everybody keeps saying whom it sees, until all agree. Notes from before we came may be an old trial's."""
    sizes = [int(size) for size in map(os.environ.get, _SIZE_VARIABLES) if size and size.isdecimal()]
    old = board.read("hello")
    members, view, changed_at = {me}, None, system.now()
    for beat, _ in enumerate(system.attempts(_PATIENCE_SECONDS, longest_pause=1), 1):
        views = {note[1]: note[2] for note in sorted(board.read("hello")) if note not in old and len(note) == 3}
        if views.keys() - members:
            members, changed_at = members | views.keys(), system.now()
        elif len(members) > 1 and all(views.get(member) == view for member in members):
            if len(members) >= sizes[0] if sizes else system.now() - changed_at > _QUIET_SECONDS:
                return members
        view = host.digest(*sorted(members))
        board.write("hello", f"{beat:04}", me, view)
    reason = "start it on several hosts at once; if you did, the mount's caches hide them from each other, so "
    raise report.error(errno.ETIMEDOUT, f"met {len(members) - 1} others: {reason}{choice.USE_REDIS}")


def _exchange(board: Board, topic: str, me: str, news: str, members: set[str]) -> list[str]:
    """Write `news`, and wait for everybody's."""
    board.write(topic, me, news or "-")
    for _ in system.attempts(_PATIENCE_SECONDS, longest_pause=1):
        heard = {note[0]: note[-1] for note in board.read(topic)}
        if members <= heard.keys():
            return [heard[member] for member in members]
    raise report.error(errno.ETIMEDOUT, f"{len(members - heard.keys())} of {len(members)} processes fell silent")


def _try(folder: str, whose: str, family: str, held: contextlib.ExitStack) -> str:
    path = os.path.join(folder, f"{whose}-{family}")  # a file each, since on NFS the families collide
    native: Callable[[int, int], None] = system.flock if family == locks.FLOCK else system.lock_range
    call = native
    if whose == "fsshim":
        call = lambda descriptor, operation: locking.call(family, descriptor, path, operation, native)  # noqa: E731
    elif probe.scope(path, family) == kinds.FAILS:
        return FAILED  # and it might never return
    descriptor = system.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    held.callback(_close, descriptor)
    try:
        call(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return BUSY if error.errno in (errno.EAGAIN, errno.EACCES) else FAILED
    held.callback(call, descriptor, fcntl.LOCK_UN)
    return GRANTED


def _close(descriptor: int) -> None:
    with ignoring():  # object stores may refuse to store an empty file again
        system.close(descriptor)

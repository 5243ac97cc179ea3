"""The file-based lock between hosts.

The lock is a folder beside the file, which exists while somebody holds it. Each holder keeps a claim in it:
a file whose name says who it is and is never used twice, so that breaking a dead claim cannot hit a live one.
Making the folder decides who wins where mkdir is atomic; listing it afterwards decides where listings are fresh.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import re
import time
from typing import NamedTuple

from ... import report
from ...filesystem import host, scratch
from .. import hidden

_SHARED = "shared"
_WANTED = "wanted"
_CLAIM = re.compile(r"(?:shared/)?v1\.(\w+)\.(\w+)\.(\d+)\.(\d+)\.(\d+)")
# How long a folder may be without a claim before its maker is taken for dead.
_VACANCY_SECONDS = 0.25
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


class Unwritable(Exception):
    """No claim can be made in this folder."""


class Claim(NamedTuple):
    name: str
    host: str
    token: str
    lease: float
    written_at: float


class FolderLease:
    def __init__(self, folder: str, token: str, lease: float) -> None:
        self._folder = folder
        self._token, self._lease = token, lease
        self._name: str | None = None
        self._beat = 0
        self._first_seen: dict[str, float] = {}
        self.holders: list[str] = []

    def attempt(self, shared: bool, announce: bool) -> bool:
        """Try to take the lock, or to convert it. `announce` asks the holder to give way afterwards."""
        if self._name is not None:
            return self._enter(shared)
        vacant_since = None
        for round in range(1000):
            try:
                hidden.make_shared_folder(self._folder)
            except FileExistsError:
                pass
            except OSError as error:
                if error.errno in (*_UNWRITABLE, errno.ENOENT):
                    raise Unwritable from error
                raise
            else:
                if self._enter(shared):
                    return True
                if round > 8:
                    return False
                time.sleep(os.urandom(1)[0] / 256 * 0.002 * 2**round)  # or the same rivals collide again
                continue
            names = self._list()
            self.holders = [name for name in names if _is_holder(name)]
            alive = [name for name in self.holders if not self._break_if_dead(name)]
            if alive and shared and all(name.startswith(_SHARED) for name in alive):
                if self._enter(shared):
                    return True
            elif alive:
                if announce and _WANTED not in names:
                    with contextlib.suppress(OSError):
                        self._create(_WANTED)
                return False
            vacant_since = vacant_since or time.monotonic()
            vacancy = time.monotonic() - vacant_since
            if vacancy > 4 * _VACANCY_SECONDS and round > 8:
                return False  # the listing is stale: it hides a claim that keeps the folder in place
            if not alive and (self.holders or vacancy > _VACANCY_SECONDS):
                self._clear()
            time.sleep(min(0.0005 * (round + 1), 0.02))
        return False

    def suspect_seconds(self) -> float:
        """How much longer to watch the holders, if by the clocks they all died long ago. Clocks never decide."""
        claims = [_parse(name) for name in self.holders]
        if not claims or not all(claim and time.time() - claim.written_at > claim.lease for claim in claims):
            return 0.0
        return max(claim.lease for claim in claims if claim) + 1

    def renew(self) -> bool:
        """Move the claim to a new name. Its old name being gone means that the lock was broken."""
        with host.exclusive(f"the claim {self._token}"):  # forked relatives take turns
            old = self._own_claims()
            if not old:
                return False
            self._beat = max(int(name.rpartition(".")[2]) for name in old)
            try:
                self._claim(old[0].startswith(_SHARED))
            except FileNotFoundError:
                return False
            if [name for name in old if self._remove(name)]:
                return True
            self.release()
            return False

    def release(self) -> tuple[bool, bool]:
        """Return whether the lock was still ours, and whether another host is waiting for it."""
        name, self._name = self._name, None
        removed = bool(name) and self._remove(str(name))
        if not removed:  # a forked relative may have renewed it
            removed = bool([name for name in self._own_claims() if self._remove(name)])
        if not removed:
            # Whoever deleted the whole folder has no use for the lock.
            return not posix.access(os.path.dirname(self._folder), os.F_OK), False
        if name and name.startswith(_SHARED) and not self._remove_folder(_SHARED):
            return True, False
        return True, not self._remove_folder("") and self._clear()

    def is_taken(self) -> bool:
        return posix.access(self._folder, os.F_OK)

    def clear_if_dead(self, dry_run: bool = False) -> None:
        """Tidy up after dead holders. A dry run only starts the watch on those of other hosts."""
        with contextlib.suppress(Unwritable):
            self.holders = [name for name in self._list() if _is_holder(name)]
            if dry_run:
                for claim in filter(None, map(_parse, self.holders)):
                    self._unchanged_for(claim)
            elif not [name for name in self.holders if not self._break_if_dead(name)]:
                time.sleep(0 if self.holders else _VACANCY_SECONDS)
                self._clear()

    def _enter(self, shared: bool) -> bool:
        earlier = self._name
        try:
            if shared:
                with contextlib.suppress(FileExistsError):
                    hidden.make_shared_folder(os.path.join(self._folder, _SHARED))
            self._claim(shared)
        except OSError as error:
            self._name = earlier
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False  # the folder was cleared under us
            if not earlier:
                self._remove_folder(_SHARED)
                self._remove_folder("")
            if error.errno in _UNWRITABLE:
                raise Unwritable from error
            raise
        names = [name for name in self._list() if _is_holder(name)]
        rivals = [name for name in names if self._token not in name and not (shared and name.startswith(_SHARED))]
        if not [name for name in rivals if not self._break_if_dead(name)]:
            for name in names:
                if self._token in name and name != self._name:
                    self._remove(name)
            return True
        self._remove(str(self._name))
        self._name = earlier
        if not earlier:
            self._remove_folder(_SHARED)
            self._remove_folder("")
        return False

    def _claim(self, shared: bool) -> None:
        self._beat += 1
        name = f"v1.{host.identity()}.{self._token}.{int(self._lease * 1000)}.{int(time.time())}.{self._beat}"
        name = f"{_SHARED}/{name}" if shared else name
        try:
            self._create(name)
        except BaseException:
            with contextlib.suppress(OSError):
                self._remove(name)
            raise
        self._name = name

    def _create(self, name: str) -> None:
        descriptor = posix.open(os.path.join(self._folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            posix.write(descriptor, b"\n")  # Mountpoint uploads an empty file only after close has returned
        finally:
            posix.close(descriptor)

    def _own_claims(self) -> list[str]:
        return [name for name in self._list() if self._token in name]

    def _list(self) -> list[str]:
        names: list[str] = []
        try:
            names += posix.listdir(self._folder)
            if _SHARED in names:
                names += [f"{_SHARED}/{name}" for name in posix.listdir(os.path.join(self._folder, _SHARED))]
        except OSError as error:
            if error.errno == errno.EACCES:
                raise Unwritable from error
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
        return names

    def _break_if_dead(self, name: str) -> bool:
        claim = _parse(name)
        if claim is None:  # a newer fsshim's, whose rules we do not know
            return False
        if claim.host == host.identity():
            dead = not host.is_held(claim.token)
        else:
            dead = self._unchanged_for(claim) > claim.lease
        if dead:
            try:
                if self._remove(name) and claim.host != host.identity():
                    report.warn(f"broke a lock in {self._folder} whose holder was silent for {claim.lease:g} s")
            except PermissionError as error:
                raise Unwritable from error
        return dead

    def _unchanged_for(self, claim: Claim) -> float:
        """By this host's own clock. Scratch remembers it, since one attempt is often all that a process makes."""
        if claim.name not in self._first_seen:
            self._first_seen = {name: at for name, at in self._first_seen.items() if name in self.holders}
            self._first_seen[claim.name] = time.monotonic()
            with contextlib.suppress(OSError), host.exclusive(f"the sightings of {os.geteuid()}"):
                path = os.path.join(scratch.root(), f"sightings-{host.identity()}")
                sightings = scratch.load(path) or {}
                self._first_seen[claim.name] = sightings.setdefault(claim.name, time.monotonic())
                scratch.save(path, dict(list(sightings.items())[-100:]))
        return time.monotonic() - self._first_seen[claim.name]

    def _clear(self) -> bool:
        """Remove a folder that has no claims; rmdir refuses if it has. Return whether it was wanted."""
        wanted = False
        for _ in range(3):
            with contextlib.suppress(OSError):
                wanted = self._remove(_WANTED) or wanted
            self._remove_folder(_SHARED)
            if self._remove_folder("") or any(map(_is_holder, self._list())):
                break
            time.sleep(0.002)
        return wanted

    def _remove(self, name: str) -> bool:
        try:
            posix.unlink(os.path.join(self._folder, name))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return False
        return True

    def _remove_folder(self, name: str) -> bool:
        try:
            posix.rmdir(os.path.join(self._folder, name))
        except OSError as error:
            return error.errno == errno.ENOENT
        return True


def folder_for(path: str, family: str) -> str:
    parent, name = os.path.split(path)
    return os.path.join(parent, f"{hidden.LOCK_PREFIX}{host.digest(name)}.{family}")


def _is_holder(name: str) -> bool:
    return re.match(r"(shared/)?v\d+\.", name) is not None


def _parse(name: str) -> Claim | None:
    match = _CLAIM.fullmatch(name)
    return match and Claim(name, match[1], match[2], int(match[3]) / 1000, int(match[4]))

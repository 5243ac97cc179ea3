"""The file-based lock between hosts. docs/locks.md has the protocol.

The lock is a folder beside the file, which exists while somebody holds it. Each holder keeps a claim in it:
an entry whose name says who it is and is never used twice, so that breaking a dead claim cannot hit a live one.
Making the folder decides who wins where mkdir is atomic; listing it afterwards decides where listings are fresh.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import time

from .. import report, runtime
from ..errors import ignoring
from ..filesystem import hidden, host, mounts
from ..pathnames import dirname, join, split
from . import liveness
from .folder import AS_FOLDER, DENIED, GONE, NO_ROOM_FOR_A_CLAIM, SHARED, WANTED, LockFolder, Unwritable

# How long a folder may be without a claim before its maker is taken for dead.
_VACANCY_SECONDS = 0.25
_COLLISIONS = 8


class FolderLease:
    def __init__(self, folder: str, token: str = "", lease: float = 0) -> None:
        self._folder = LockFolder(folder)
        self._token, self._lease = token, lease
        self._name: str | None = None
        self._beat = 0
        self.holders: list[str] = []

    def attempt(self, shared: bool, announce: bool) -> bool:
        if self._name is not None:
            return (shared or not self._rivals(self._folder.names(), shared)) and self._enter(shared)
        started = time.monotonic()
        collisions = 0
        while collisions < _COLLISIONS:
            joining = False
            if not self._folder.make():
                names = self._folder.names()
                if self._rivals(names, shared):
                    if announce and WANTED not in names:
                        with ignoring():
                            self._folder.add_file(WANTED)
                    return False
                joining = bool(self.holders)
                waited = time.monotonic() - started
                is_overdue = waited > _VACANCY_SECONDS or any(map(liveness.is_claim, names))
                if not joining and not (is_overdue and self._is_here_to_stay(names)):
                    if waited > 4 * _VACANCY_SECONDS:
                        collisions += 1  # the listing is stale: it hides a claim that keeps the folder in place
                    runtime.sleep(min(0.0005 + waited / 4, 0.02))
                    continue
            if self._enter(shared, joining):
                return True
            runtime.sleep(os.urandom(1)[0] / 256 * 0.002 * 2**collisions)  # or the same rivals collide again
            collisions += 1
        return False

    def suspect_seconds(self) -> float:
        claims = [liveness.parse(name) for name in self.holders]
        if not claims or not all(claim and time.time() - claim.written_at > claim.lease for claim in claims):
            return 0.0
        return max(claim.lease for claim in claims if claim) + 1

    def renew(self) -> bool:
        """Move the claim to a new name. Its old name being gone means that the lock was broken."""
        old = self._own(self._folder.names())  # not self._name, which a forked relative may have renewed
        if old:
            self._beat = max(claim.beat for claim in map(liveness.parse, old) if claim)
            with contextlib.suppress(FileNotFoundError):
                self._claim(old[0].startswith(SHARED))
        return self._remove_all(old) or self._is_moot()

    def release(self) -> tuple[bool, bool]:
        name = self._name
        if name is None:
            return False, False
        was_ours = self._folder.remove(name) or self._remove_all(self._own(self._folder.names()))
        self._name = None
        if name.startswith(SHARED) and self._folder.remove_if_empty(SHARED) == errno.ENOTEMPTY:
            return was_ours, False
        wanted = bool(self._folder.remove_if_empty()) and self._folder.clear()
        return was_ours or self._is_moot(), wanted

    def is_taken(self) -> bool:
        return self._folder.has_claims()

    def follow(self, folder: str) -> None:
        """A folder above was renamed, and may have taken the claim along."""
        if self._name and posix.access(join(folder, self._name), os.F_OK):
            self._folder.path = folder

    def has_live_claims(self) -> bool:
        """Changes nothing."""
        claims = map(liveness.parse, filter(liveness.is_claim, self._folder.names()))
        return any(claim is None or not claim.is_dead() for claim in claims)

    def in_doubt(self) -> set[str]:
        """The claims of other hosts that have not been watched for a whole lease. Looking starts the watch."""
        claims = filter(None, map(liveness.parse, self._folder.names()))
        return {claim.name for claim in claims if claim.host != host.identity() and not claim.is_dead()}

    def clear_if_dead(self) -> None:
        names = self._folder.names()
        if not self._rivals(names, shared=False):
            runtime.sleep(0 if any(map(liveness.is_claim, names)) else _VACANCY_SECONDS)
            self._folder.clear()

    def _enter(self, shared: bool, joining: bool = False) -> bool:
        """Make a claim, and keep it if no rival's shows afterwards. If not, what was held before stays."""
        earlier, entered = self._name, False
        try:
            # One who joins must find the readers' folder there: a stale listing may hide a writer.
            if shared and not joining:
                self._folder.admit_readers()
            is_alone = self._claim(shared)
            names = [] if is_alone and not earlier else self._folder.names(must_see=True)
            # In a downgrade, any other claim is one that is about to lose to ours.
            if (earlier and shared) or not self._rivals(names, shared):
                # With no earlier claim left to remove, the lock was lost, which the next renewal reports.
                entered = not earlier or self._remove_all([name for name in self._own(names) if name != self._name])
        except OSError as error:
            if error.errno in NO_ROOM_FOR_A_CLAIM and not earlier:
                raise Unwritable(*error.args) from error
            if error.errno not in GONE:  # else the folder was cleared under us
                raise
        finally:
            if not entered:
                self._withdraw(earlier)
        if entered and earlier and not shared:
            self._folder.remove_if_empty(SHARED)
        return entered

    def _claim(self, shared: bool) -> bool:
        """Return whether it is known to be the only one. A link count can tell, for a third of a listing's cost."""
        self._beat += 1
        name = liveness.Claim(host.identity(), self._token, self._lease, int(time.time()), self._beat).name
        earlier = self._name
        try:
            if not shared and self._folder.may_count_subfolders():
                self._name = name + AS_FOLDER
                count = self._folder.add_subfolder(self._name)
                if count:
                    return count == 1
            self._name = f"{SHARED}/{name}" if shared else name
            self._folder.add_file(self._name)
            return False
        except BaseException:
            self._withdraw(earlier)
            raise

    def _withdraw(self, earlier: str | None) -> None:
        name, self._name = self._name, earlier
        with ignoring():
            if name and name != earlier:
                self._folder.remove(name)
        if not earlier:
            self._folder.remove_if_empty(SHARED)
            self._folder.remove_if_empty()

    def _rivals(self, names: list[str], shared: bool) -> list[str]:
        """Break the dead claims among `names`, and return the live ones that are in the way."""
        others = [name for name in names if liveness.is_claim(name) and not self._own([name])]
        self.holders = [name for name in others if not self._break_if_dead(name)]
        return [name for name in self.holders if not (shared and name.startswith(SHARED))]

    def _break_if_dead(self, name: str) -> bool:
        claim = liveness.parse(name)
        if claim is None:
            remark = f"has a lock from a newer fsshim, which this one never breaks: {self._folder.path}"
            report.fallback(self._folder.mount.point, "newer lock", remark)
        if claim is None or not claim.is_dead():
            return False
        try:
            removed = self._folder.remove(name)
        except OSError as error:
            if error.errno not in (*DENIED, errno.ENOTEMPTY):
                raise
            self._folder.was_denied = True
            return True
        if removed and claim.host != host.identity():
            report.warn(f"broke a lock in {self._folder.path} whose holder was silent for {claim.lease:g} s")
        return removed or claim.host == host.identity()  # if it has gone, it may have been renewed this instant

    def _is_here_to_stay(self, names: list[str]) -> bool:
        """Remove a folder without live claims. Another user's, or one with litter in it, has to be used as it is."""
        self._folder.clear()
        has_litter = any(name not in (SHARED, WANTED) and not liveness.is_claim(name) for name in names)
        return self._folder.was_denied or has_litter

    def _is_moot(self) -> bool:
        """Whoever deleted the file's whole folder has no use for the lock."""
        return not posix.access(dirname(self._folder.path), os.F_OK)

    def _own(self, names: list[str]) -> list[str]:
        return [name for name in names if f".{self._token}." in name]

    def _remove_all(self, names: list[str]) -> bool:
        """Return whether any was there."""
        return sum(map(self._folder.remove, names)) > 0


def folder_for(path: str, family: str) -> str:
    # The folder above a mount point is on another filesystem.
    parent, name = (path, "") if path == mounts.mount_of(path).point else split(path)
    return join(parent, f"{hidden.LOCK_PREFIX}{host.digest(name)}.{family}")

"""The file-based lock between hosts. docs/locks.md has the protocol.

The lock is a folder beside the file, which exists while somebody holds it. Each holder keeps a claim in it:
an entry whose name says who it is and is never used twice, so that breaking a dead claim cannot hit a live one.
Making the folder decides who wins where mkdir is atomic; listing it afterwards decides where listings are fresh.
"""

from __future__ import annotations

import errno
import os

from ..base import report, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import dirname, join, split
from ..filesystem import hidden, host, mounts
from . import liveness
from .folder import AS_FOLDER, DENIED, GONE, NO_ROOM_FOR_A_CLAIM, SHARED, WANTED, LockFolder, Unwritable

# How long a folder may be without a claim before its maker is taken for dead.
_VACANCY_SECONDS = 0.25
_COLLISIONS = 8
# Read-only credentials give EIO every time. rclone gives it once, when a rival removes the folder.
_FAILED_UPLOADS = 3


class FolderLease:
    """One holder's claim between hosts."""

    def __init__(self, folder: str, token: str = "", lease: float = 0) -> None:
        self._folder = LockFolder(folder)
        self._token, self._lease = token, lease
        self._name: str | None = None
        self._beat = self._failed_uploads = 0
        # A step was cut short, and may have left a claim or a folder that `_name` does not tell of.
        self._is_untidy = False
        self.holders: list[str] = []  # the claims that the last attempt met

    def attempt(self, shared: bool, announce: bool) -> bool:
        """Try to take the lock, or to convert it. `announce` asks the holder to give way afterwards."""
        was_untidy, self._is_untidy = self._is_untidy, True
        if self._name is None:
            granted = self._take(shared, announce)
        else:
            granted = (shared or not self._rivals(self._folder.names(), shared)) and self._enter(shared)
        self._is_untidy = was_untidy
        return granted

    def _take(self, shared: bool, announce: bool) -> bool:
        collisions = self._failed_uploads = 0
        for waited in system.attempts(longest_pause=0.02, jitter=True):
            if collisions == _COLLISIONS:
                break
            joining = False
            if not self._folder.make():
                names = self._folder.names()
                if self._rivals(names, shared):
                    if announce and WANTED not in names:
                        with ignoring():
                            self._folder.add_file(WANTED)
                    return False
                joining = bool(self.holders)
                is_overdue = waited > _VACANCY_SECONDS or any(map(liveness.is_claim, names))
                # Where the listing alone decides, it does not matter who made the folder.
                if not (joining or self._folder.renews_listings or (is_overdue and self._is_here_to_stay(names))):
                    if waited > 4 * _VACANCY_SECONDS:
                        collisions += 1  # the listing is stale: it hides a claim that keeps the folder in place
                    continue
            if self._enter(shared, joining):
                return True
            system.sleep(system.urandom(1)[0] / 256 * 0.002 * 2**collisions)  # or the same rivals collide again
            collisions += 1
        return False

    def suspect_seconds(self) -> float:
        """How much longer to watch the holders, if by the clocks they all died long ago."""
        claims = [liveness.parse(name) for name in self.holders]
        if not claims or not all(claim and system.wall_time() - claim.written_at > claim.lease for claim in claims):
            return 0.0
        return max(claim.lease for claim in claims if claim) + 1

    def renew(self) -> bool:
        """Move the claim to a new name. Its old name being gone means that the lock was broken."""
        self._is_untidy = True
        old = self._own(self._folder.names())  # not self._name, which a forked relative may have renewed
        if old:
            self._beat = max(claim.beat for claim in map(liveness.parse, old) if claim)
            with ignoring(errno.ENOENT):
                self._claim(old[0].startswith(SHARED))
        was_ours = self._remove_all(old) or self._is_moot()
        self._is_untidy = False
        return was_ours

    def release(self) -> tuple[bool, bool]:
        """Return whether the lock was still ours, and whether another host is waiting for it."""
        name, is_untidy = self._name, self._is_untidy
        if name is None and not is_untidy:
            return False, False
        self._is_untidy = True
        was_ours = name is not None and self._folder.remove(name)
        if is_untidy or not was_ours:
            was_ours |= self._remove_all(self._own(self._folder.names()))
        has_readers = name and name.startswith(SHARED) and self._folder.remove_if_empty(SHARED) == errno.ENOTEMPTY
        refusal = None if has_readers else self._folder.remove_if_empty()
        wanted = refusal is not None and refusal not in GONE and self._folder.clear()
        if refusal not in (None, errno.ENOTEMPTY) and (was_ours or is_untidy):
            self._folder.restore_parents()
        self._name, self._is_untidy = None, False
        return was_ours or self._is_moot(), wanted

    def is_taken(self) -> bool:
        return self._folder.has_claims()

    def is_held_on_this_host(self) -> bool:
        return any(claim and claim.host == host.identity() for claim in map(liveness.parse, self._folder.names()))

    def follow(self, folder: str) -> None:
        """A folder above was renamed, and may have taken the claim along."""
        if self._own(LockFolder(folder).names()):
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
            system.sleep(0 if any(map(liveness.is_claim, names)) else _VACANCY_SECONDS)
            self._folder.clear()

    def _enter(self, shared: bool, joining: bool = False) -> bool:
        """Make a claim, and keep it if no rival's shows afterwards. If not, what was held before stays."""
        earlier, entered, is_claiming = self._name, False, True
        try:
            # One who joins must find the readers' folder there: a stale listing may hide a writer.
            if shared and not joining:
                self._folder.admit_readers()
            is_alone, is_claiming = self._claim(shared), False
            names = [] if is_alone and not earlier else self._folder.names(must_see=True)
            is_stale = self._folder.renews_listings and self._name not in names
            # In a downgrade, any other claim is one that is about to lose to ours.
            if (earlier and shared) or not (is_stale or self._rivals(names, shared)):
                entered = True  # from here on, the new claim may be the only one
                # With no earlier claim left to remove, the lock was lost, which the next renewal reports.
                entered = not earlier or self._remove_all([name for name in self._own(names) if name != self._name])
        except OSError as error:
            is_upload = error.errno == errno.EIO and is_claiming and not str(error.filename).endswith(AS_FOLDER)
            self._failed_uploads = self._failed_uploads + 1 if is_upload else 0
            if (error.errno in NO_ROOM_FOR_A_CLAIM or self._failed_uploads == _FAILED_UPLOADS) and not earlier:
                raise Unwritable(*error.args) from error
            if error.errno not in GONE and (earlier or not is_upload):  # else the folder was cleared under us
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
        name = liveness.Claim(host.identity(), self._token, self._lease, int(system.wall_time()), self._beat).name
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
        was_there = name and name != earlier and attempt(self._folder.remove, name)
        if not earlier:
            self._folder.remove_if_empty(SHARED)
            if self._folder.remove_if_empty() not in (None, errno.ENOTEMPTY) and was_there:
                self._folder.restore_parents()

    def _rivals(self, names: list[str], shared: bool) -> list[str]:
        """Break the dead claims among `names`, and return the live ones that are in the way."""
        others = [name for name in names if liveness.is_claim(name) and not self._own([name])]
        self.holders = [name for name in others if not self._break_if_dead(name)]
        return [name for name in self.holders if not (shared and name.startswith(SHARED))]

    def _break_if_dead(self, name: str) -> bool:
        claim = liveness.parse(name)
        if claim is None:
            remark = f"has a lock from a newer fsshim, which this one never breaks: {self._folder.path}"
            report.notice(mounts.label(self._folder.path), "newer lock", remark)
        if claim is None or not claim.is_dead():
            return False
        try:
            removed = self._folder.remove(name)
        except OSError as error:
            if error.errno not in (*DENIED, errno.ENOTEMPTY):
                raise
            self._folder.was_denied = True
            return True
        if removed:
            self._folder.restore_parents()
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
        return not system.access(dirname(self._folder.path), os.F_OK)

    def _own(self, names: list[str]) -> list[str]:
        return [name for name in names if f".{self._token}." in name]

    def _remove_all(self, names: list[str]) -> bool:
        """Return whether any was there."""
        return sum(map(self._folder.remove, names)) > 0


def folder_for(path: str, family: str) -> str:
    # The folder above a mount point is on another filesystem.
    parent, name = (path, "") if path == mounts.mount_of(path).point else split(path)
    return join(parent, f"{hidden.LOCK_PREFIX}{host.digest(name)}.{family}")

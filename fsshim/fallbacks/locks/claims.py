"""The file-based lock between hosts. docs/locks.md has the protocol.

The lock is a folder beside the file, which exists while somebody holds it. Each holder keeps a claim in it:
a file whose name says who it is and is never used twice, so that breaking a dead claim cannot hit a live one.
Making the folder decides who wins where mkdir is atomic; listing it afterwards decides where listings are fresh.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import time

from ... import report
from ...filesystem import host, kinds, mounts
from .. import hidden
from . import liveness

_SHARED = "shared"
_WANTED = "wanted"
# How long a folder may be without a claim before its maker is taken for dead.
_VACANCY_SECONDS = 0.25
_COLLISIONS = 8
_GONE = (errno.ENOENT, errno.ESTALE)
_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_CLAIM = (*_DENIED, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)


class Unwritable(OSError):
    """No claim can be made in this folder, and none that is in the way can be seen."""


class FolderLease:
    def __init__(self, folder: str, token: str, lease: float) -> None:
        self._folder = folder
        self._token, self._lease = token, lease
        self._name: str | None = None
        self._beat = 0
        self._was_denied = False
        self.holders: list[str] = []

    def attempt(self, shared: bool, announce: bool) -> bool:
        if self._name is not None:
            return (shared or not self._rivals(self._list(), shared)) and self._enter(shared)
        started = time.monotonic()
        collisions = 0
        while collisions < _COLLISIONS:
            joining = False
            if not self._make_folder():
                names = self._list()
                if self._rivals(names, shared):
                    if announce and _WANTED not in names:
                        with contextlib.suppress(OSError):
                            self._create(_WANTED)
                    return False
                joining = bool(self.holders)
                waited = time.monotonic() - started
                is_overdue = waited > _VACANCY_SECONDS or any(map(liveness.is_claim, names))
                if not joining and not (is_overdue and self._is_here_to_stay(names)):
                    if waited > 4 * _VACANCY_SECONDS:
                        collisions += 1  # the listing is stale: it hides a claim that keeps the folder in place
                    time.sleep(min(0.0005 + waited / 4, 0.02))
                    continue
            if self._enter(shared, joining):
                return True
            time.sleep(os.urandom(1)[0] / 256 * 0.002 * 2**collisions)  # or the same rivals collide again
            collisions += 1
        return False

    def suspect_seconds(self) -> float:
        claims = [liveness.parse(name) for name in self.holders]
        if not claims or not all(claim and time.time() - claim.written_at > claim.lease for claim in claims):
            return 0.0
        return max(claim.lease for claim in claims if claim) + 1

    def renew(self) -> bool:
        """Move the claim to a new name. Its old name being gone means that the lock was broken."""
        old = self._own_claims()  # not self._name, which a forked relative may have renewed
        if old:
            self._beat = max(int(name.rpartition(".")[2]) for name in old)
            with contextlib.suppress(FileNotFoundError):
                self._claim(old[0].startswith(_SHARED))
        return bool([name for name in old if self._remove(name)]) or self._is_moot()

    def release(self) -> tuple[bool, bool]:
        name = self._name
        if name is None:
            return False, False
        was_ours = self._remove(name) or bool([other for other in self._own_claims() if self._remove(other)])
        self._name = None
        if name.startswith(_SHARED) and self._remove_folder(_SHARED) == errno.ENOTEMPTY:
            return was_ours, False
        wanted = bool(self._remove_folder()) and self._clear()
        return was_ours or self._is_moot(), wanted

    def is_taken(self) -> bool:
        return any(map(liveness.is_claim, self._list()))

    def follow(self, folder: str) -> None:
        """A folder above was renamed, and may have taken the claim along."""
        if self._name and posix.access(os.path.join(folder, self._name), os.F_OK):
            self._folder = folder

    def clear_if_dead(self, dry_run: bool = False) -> None:
        """Tidy up after dead holders. A dry run only starts the watch on those of other hosts."""
        names = self._list()
        if dry_run:
            for claim in filter(None, map(liveness.parse, names)):
                claim.is_dead()
        elif not self._rivals(names, shared=False):
            time.sleep(0 if any(map(liveness.is_claim, names)) else _VACANCY_SECONDS)
            self._clear()

    def _make_folder(self) -> bool:
        try:
            hidden.make_shared_folder(self._folder)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in (*_NO_CLAIM, errno.ENOENT):
                raise
            if posix.access(self._folder, os.F_OK):  # a full or read-only mount need not say that it exists
                return False
            raise Unwritable(*error.args) from error
        return True

    def _enter(self, shared: bool, joining: bool = False) -> bool:
        """Make a claim, and keep it if no rival's shows afterwards. If not, what was held before stays."""
        earlier, entered = self._name, False
        try:
            # One who joins must find the readers' folder there: a stale listing may hide a writer.
            if shared and not joining:
                with contextlib.suppress(FileExistsError):
                    hidden.make_shared_folder(os.path.join(self._folder, _SHARED))
            self._claim(shared)
            names = self._list()
            # In a downgrade, any other claim is one that is about to lose to ours.
            entered = bool(earlier and shared) or not self._rivals(names, shared)
        except OSError as error:
            if error.errno in _NO_CLAIM and not earlier:
                raise Unwritable(*error.args) from error
            if error.errno not in _GONE:  # else the folder was cleared under us
                raise
        finally:
            if not entered:
                self._withdraw(earlier)
        if entered and earlier:
            if not [name for name in names if self._token in name and name != self._name and self._remove(name)]:
                self._withdraw(earlier)  # the earlier claim was broken, which the next renewal reports
                return False
            if not shared:
                self._remove_folder(_SHARED)
        return entered

    def _withdraw(self, earlier: str | None) -> None:
        name, self._name = self._name, earlier
        with contextlib.suppress(OSError):
            if name and name != earlier:
                self._remove(name)
        if not earlier:
            self._remove_folder(_SHARED)
            self._remove_folder()

    def _claim(self, shared: bool) -> None:
        self._beat += 1
        name = liveness.Claim(host.identity(), self._token, self._lease, int(time.time()), self._beat).name
        earlier, self._name = self._name, f"{_SHARED}/{name}" if shared else name
        try:
            self._create(self._name)
        except BaseException:
            self._withdraw(earlier)
            raise

    def _rivals(self, names: list[str], shared: bool) -> list[str]:
        """Break the dead claims among `names`, and return the live ones that are in the way."""
        others = [name for name in names if liveness.is_claim(name) and f".{self._token}." not in name]
        self.holders = [name for name in others if not self._break_if_dead(name)]
        return [name for name in self.holders if not (shared and name.startswith(_SHARED))]

    def _break_if_dead(self, name: str) -> bool:
        claim = liveness.parse(name)
        if claim is None:
            remark = f"has a lock from a newer fsshim, which this one never breaks: {self._folder}"
            report.fallback(mounts.mount_of(self._folder).point, "newer lock", remark)
        if claim is None or not claim.is_dead():
            return False
        try:
            removed = self._remove(name)
        except OSError as error:
            if error.errno not in _DENIED:
                raise
            self._was_denied = True
            return True
        if removed and claim.host != host.identity():
            report.warn(f"broke a lock in {self._folder} whose holder was silent for {claim.lease:g} s")
        return removed or claim.host == host.identity()  # if it has gone, it may have been renewed this instant

    def _is_here_to_stay(self, names: list[str]) -> bool:
        """Remove a folder without live claims. Another user's, or one with litter in it, has to be used as it is."""
        self._clear()
        has_litter = any(name not in (_SHARED, _WANTED) and not liveness.is_claim(name) for name in names)
        return self._was_denied or has_litter

    def _is_moot(self) -> bool:
        """Whoever deleted the file's whole folder has no use for the lock."""
        return not posix.access(os.path.dirname(self._folder), os.F_OK)

    def _clear(self) -> bool:
        """Remove a folder that has no claims; rmdir refuses if it has. Return whether it was wanted."""
        wanted = False
        for _ in range(3):
            with contextlib.suppress(OSError):
                wanted = self._remove(_WANTED) or wanted
            self._remove_folder(_SHARED)
            refusal = self._remove_folder()
            self._was_denied |= refusal in _DENIED
            if refusal != errno.ENOTEMPTY or self.is_taken():
                break
            time.sleep(0.002)
        return wanted

    def _own_claims(self) -> list[str]:
        return [name for name in self._list() if f".{self._token}." in name]

    def _list(self) -> list[str]:
        names: list[str] = []
        try:
            names += posix.listdir(self._folder)
            if _SHARED in names:
                names += [f"{_SHARED}/{name}" for name in posix.listdir(os.path.join(self._folder, _SHARED))]
        except OSError as error:
            # Another user's folder looks empty, and is found out when it cannot be removed or written.
            if error.errno not in _GONE and (error.errno != errno.EACCES or self._name):
                raise
        return names

    def _create(self, name: str) -> None:
        descriptor = posix.open(os.path.join(self._folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if kinds.kind_of(mounts.mount_of(self._folder)).name == kinds.MOUNTPOINT:
                posix.write(descriptor, b"\n")  # it uploads an empty file only after close has returned
        finally:
            posix.close(descriptor)

    def _remove(self, name: str) -> bool:
        try:
            posix.unlink(os.path.join(self._folder, name))
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return False
        return True

    def _remove_folder(self, name: str = "") -> int | None:
        """The errno, if it is still there."""
        try:
            posix.rmdir(os.path.join(self._folder, name))
        except OSError as error:
            return None if error.errno in _GONE else error.errno
        return None


def folder_for(path: str, family: str) -> str:
    # The folder above a mount point is on another filesystem.
    parent, name = (path, "") if path == mounts.mount_of(path).point else os.path.split(path)
    return os.path.join(parent, f"{hidden.LOCK_PREFIX}{host.digest(name)}.{family}")

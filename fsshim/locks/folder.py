"""The folder of a file-based lock, which other processes change and remove at any moment."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, folders_up
from ..filesystem import deleting, hidden, host, kinds, mounts, unfinished
from . import caches, choice, liveness

SHARED = "shared"
WANTED = "wanted"
GONE = (errno.ENOENT, errno.ESTALE)
DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)
NO_ROOM_FOR_A_CLAIM = (*DENIED, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
# Ends the name of a claim that is a folder.
AS_FOLDER = ".d"

# The devices of mounts whose folders do not count their subfolders. Object stores may not even keep an empty one.
_without_link_counts: set[str] = set()


class Unwritable(OSError):
    """No claim can be made in this folder, and none that is in the way can be seen."""


class LockFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.mount = mounts.mount_of(path)
        # Whether something in it belongs to another user, so that it cannot be removed.
        self.was_denied = False
        kind = kinds.kind_of(self.mount)
        self._is_object_store = self.mount.type.startswith("fuse") and kind.flock == kinds.HOST
        self._needs_contents = kinds.Quirk.STORES_EMPTY_FILES_LATE in kind.quirks
        self.renews_listings = caches.can_renew_listing(path)
        self._is_renewed_by_change = kinds.Quirk.CHANGE_RENEWS_LISTING in kind.quirks
        self._just_made = ""

    def make(self) -> bool:
        """Return whether this call made it."""
        try:
            hidden.make_shared_folder(self.path)
        except FileExistsError:
            if attempt(system.readlink, self.path):
                raise choice.refusal(f"{self.path} is a link, which is not followed; remove it", self.path) from None
            return False
        except OSError as error:
            if error.errno not in (*NO_ROOM_FOR_A_CLAIM, errno.ENOENT):
                raise
            # A full or read-only mount need not say that it exists. ENOENT can mean that a rival cleared it at once.
            if system.access(dirname(self.path) if error.errno == errno.ENOENT else self.path, os.F_OK):
                return False
            raise Unwritable(*error.args) from error
        return True

    def admit_readers(self) -> None:
        with ignoring(errno.EEXIST):
            hidden.make_shared_folder(f"{self.path}/{SHARED}")

    def names(self, must_see: bool = False) -> list[str]:
        """Without `must_see`, a folder that is closed to this user looks empty, until it cannot be removed."""
        names: list[str] = []
        try:
            with self._turn():
                names += self._list(self.path)
                if SHARED in names:
                    names += [f"{SHARED}/{name}" for name in self._list(f"{self.path}/{SHARED}")]
        except OSError as error:
            if error.errno not in GONE and (must_see or error.errno != errno.EACCES):
                raise
        return names

    def has_claims(self) -> bool:
        return any(map(liveness.is_claim, self.names()))

    def may_count_subfolders(self) -> bool:
        return not self._is_object_store and self.mount.device not in _without_link_counts

    def add_subfolder(self, name: str) -> int:
        """Return how many there are now. If the mount does not tell, return 0 and add nothing."""
        system.mkdir(f"{self.path}/{name}")
        count = max(system.stat(self.path).st_nlink - 2, 0)
        if not count:
            system.rmdir(f"{self.path}/{name}")  # raises if it went uncounted because it was gone
            _without_link_counts.add(self.mount.device)
        return count

    def add_file(self, name: str) -> None:
        def fill(descriptor: int) -> None:
            if self._needs_contents:
                system.write(descriptor, b"\n")

        with self._turn():
            unfinished.with_file(f"{self.path}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, fill)
        self._just_made = f"{self.path}/{name}" if name != WANTED else ""  # a claim, which is listed next

    def remove(self, name: str) -> bool:
        """Return whether it was there."""
        try:
            with self._turn():
                (system.rmdir if name.endswith(AS_FOLDER) else deleting.delete)(f"{self.path}/{name}")
        except OSError as error:
            if error.errno not in GONE:
                raise
            return False
        return True

    def remove_if_empty(self, subfolder: str = "") -> int | None:
        """The errno, if this call did not remove it."""
        try:
            system.rmdir(f"{self.path}/{subfolder}")
        except OSError as error:
            if error.errno is None:
                raise
            return error.errno
        return None

    def restore_parents(self) -> None:
        """On Mountpoint, a folder goes with its last object, which may have been a claim."""
        parent = dirname(self.path)
        with ignoring():
            with ignoring(errno.ENOENT):
                system.mkdir(parent)  # unlike stat, it is not answered from a cache
            for folder in reversed(folders_up(parent, self.mount.point)):
                attempt(system.mkdir, folder)

    def clear(self) -> bool:
        """Remove it if it has no claims; rmdir refuses if it has. Return whether it was wanted."""
        wanted = False
        for _ in itertools.islice(system.attempts(), 3):
            with ignoring():
                wanted = self.remove(WANTED) or wanted
            self.remove_if_empty(SHARED)
            refusal = self.remove_if_empty()
            self.was_denied |= refusal in DENIED
            if refusal != errno.ENOTEMPTY or any(map(liveness.is_claim, names := self.names())):
                break
            for name in names:
                if basename(name).startswith(caches.LOOK_PREFIX):  # its maker may have been killed
                    attempt(self.remove, name)
        return wanted

    def _list(self, folder: str) -> list[str]:
        just_made, self._just_made = self._just_made, ""
        if self._is_renewed_by_change:
            names = caches.list_afresh(folder, has_just_changed=dirname(just_made) == folder)
            return [name for name in names if name == basename(just_made) or caches.is_still_there(f"{folder}/{name}")]
        # A folder that rclone has listed afresh has no subfolder in its cache.
        return caches.list_afresh(folder) if self.renews_listings and folder == self.path else system.listdir(folder)

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """Renewing a listing would disturb what another process of this host is doing in the folder."""
        return host.exclusive(f"the lock folder {self.path}") if self.renews_listings else contextlib.nullcontext()

"""A video or sound file that C code writes in one go, and goes back in for its header."""

from __future__ import annotations

import contextlib
import errno
import os
import weakref
from typing import Any, Callable, Iterator

from ..base import report, system
from ..base.errors import attempt, is_failed_call
from ..copies import transactions
from .base import Session

# The library is left to meet these itself, and to report them in its own way.
_ORDINARY_ERRORS = (errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG)


class Recording(Session):
    """The library writes `local`. `close(owner)` has it complete the file, and is called at exit.

    `mutex` is held round the library's writes: at exit a daemon thread may be in one, and closing would crash it.
    """

    def __init__(self, target: str, flags: int, owner: object, close: Callable[[Any], object]) -> None:
        super().__init__(target)
        self._owner, self._close = weakref.ref(owner), close
        self._transaction = transactions.FileTransaction(target, flags)
        self.local = self._transaction.local
        self.begin()

    @contextlib.contextmanager
    def completing(self) -> Iterator[None]:
        """Round the library's own close. If that is interrupted, the next close or the exit publishes."""
        with self.mutex:
            yield
            if not self.is_listed():  # a second close, or a forked child's
                return
            if _is_disk_full(self.local):
                self.discard()  # a write may have failed, and these libraries do not always say
                raise report.error(errno.ENOSPC, "scratch is full; set FSSHIM_SCRATCH", self.target)
            self._transaction.commit()
            self.forget()

    def discard(self) -> None:
        system.close(system.open(self.local, os.O_CREAT, 0o600))  # cv2 deletes a file that it cannot start
        self._transaction.discard()
        self.forget()

    def finish(self) -> None:
        self.run_unattended(self._complete, wait=True)

    def _complete(self) -> None:
        with self.completing():
            owner = self._owner()
            try:
                if owner is not None:
                    self._close(owner)
            except RuntimeError as error:  # which is how these libraries fail
                raise report.error(errno.EIO, f"the library could not close it: {error}", self.target) from error


def begin(
    target: str, flags: int, owner: object, close: Callable[[Any], object], *also_needed: str
) -> Recording | None:
    """None if the library is to be given the target itself."""
    try:
        is_needed = transactions.needs_staging(target, "overwrite", *also_needed)
        return Recording(target, flags, owner, close) if is_needed else None
    except OSError as error:
        if is_failed_call(error, *_ORDINARY_ERRORS):
            return None
        raise


def _is_disk_full(path: str) -> bool:
    space: Any = attempt(system.statvfs, path)
    return bool(space and space.f_blocks and not (space.f_bavail if system.geteuid() else space.f_bfree))

"""What state a copy is in, and what is to be done with it. Nothing here touches a file or a clock.

    CLEAN --write--> CHANGING --close, flush, commit--> WHOLE --publish--> CLEAN --last user goes--> removed
                        |                                 |
                        +--its writer died--> TORN        +--a close failed--> KEPT --recover--> removed

A log, or a file that is written from its start, is WHOLE after every write.
"""

from __future__ import annotations

import errno
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from ..base.runtime import pause_after

# Rows wait this long, and in proportion for a larger file, so that the traffic has a ceiling.
_FIRST_ROW_SECONDS, _ROW_SECONDS, _SMALL_FILE = 1.0, 5.0, 4 << 20
# Stands in for a measurement until the first publish, so that a flush just before the close is not a second upload.
_GUESSED_BYTES_PER_SECOND, _TINY_FILE = 50 << 20, 1 << 20
# A larger file that is mapped is not searched for changes each time that a child starts.
_LARGE_MAPPING = 64 << 20
# The job itself waits for a new standby upload after each publish, so that gets this share of its time.
_STANDBY_SHARE = 0.02
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 60.0
_TRIES_IN_ANY_CASE = 3
# These need a person. Any other failure may pass.
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENODEV)


class Kind(Enum):
    LOG = auto()  # only added to, so other writers' rows can be merged
    FILE = auto()
    UPDATE = auto()  # changed in place, and whole only when its writer says so
    DATABASE = auto()
    TREE = auto()


class Content(Enum):
    CLEAN = auto()
    CHANGING = auto()
    WHOLE = auto()
    TORN = auto()
    KEPT = auto()


class Users(IntEnum):
    NONE = auto()
    READERS = auto()
    WRITERS = auto()
    LIBRARY = auto()


class Failure(NamedTuple):
    """Of the last attempt to publish."""

    errno: int
    text: str
    filename: str | None = None
    tries: int = 1

    def error(self) -> OSError:
        return OSError(self.errno, self.text, self.filename)

    def may_pass(self) -> bool:
        return self.errno not in _LASTING or self.tries < _TRIES_IN_ANY_CASE


class CopyStatus(NamedTuple):
    kind: Kind
    content: Content
    users: Users
    # A process that has written it is alive, though it may have closed it.
    has_live_writer: bool = False
    is_set_aside: bool = False
    is_mapped: bool = False
    # A library's flush that was put off.
    has_flush_waiting: bool = False
    failure: Failure | None = None
    size: int = 0
    # How long the last publish took, if there was one.
    publish_seconds: float | None = None
    # How long it took to begin the upload that keeps a log's rows safe meanwhile.
    standby_seconds: float = 0.0
    # Since the last attempt to publish, or else since the copy was made.
    seconds_waited: float = 0.0


class Event(Enum):
    CLOSE = auto()
    FLUSH = auto()  # by a library, or a commit
    SYNC = auto()  # fsync, or the end of a lock that other hosts share
    UNLOCK = auto()  # the end of a lock whose next holder is on this host
    CHILD = auto()
    TICK = auto()
    EXIT = auto()
    RECOVER = auto()
    RELEASE = auto()  # somebody asks whether it can go


class Budget(NamedTuple):
    # Publishing that could wait has had its share of the time or the traffic.
    is_spent: bool = False
    # The process goes on, and may open the file again.
    may_reopen: bool = False
    # Somebody is waiting for what was put off, or the job is about to be killed.
    is_urgent: bool = False


class Action(Enum):
    NOTHING = auto()
    PUBLISH = auto()
    PUBLISH_FLUSH = auto()  # the waiting flush, whatever has been written since
    DEFER = auto()
    REMOVE = auto()
    SET_ASIDE = auto()


AMPLE = Budget()


def decide(status: CopyStatus, event: Event, budget: Budget = AMPLE) -> Action:
    if event is Event.RECOVER:
        return _on_recovery(status)
    if status.is_set_aside:
        return Action.NOTHING
    if event is Event.CLOSE:
        return _on_close(status, budget)
    if event is Event.FLUSH:
        is_affordable = status.kind is Kind.DATABASE and not budget.is_spent
        return Action.PUBLISH if is_affordable or budget.is_urgent or _is_due(status) else Action.DEFER
    if event in (Event.SYNC, Event.UNLOCK):
        return _on_sync(status, event, budget)
    if event is Event.CHILD:
        return _before_child(status, budget)
    if event is Event.TICK:
        return _on_tick(status, budget)
    return _finish(status) if event is Event.EXIT else _release(status)


def _on_close(status: CopyStatus, budget: Budget) -> Action:
    if status.kind is Kind.LOG and budget.may_reopen:
        if status.content is not Content.WHOLE:
            return Action.NOTHING  # it stays for a while, so that a loop does not fetch it for every row
        return Action.DEFER if budget.is_spent and not status.failure else Action.PUBLISH
    return Action.PUBLISH if status.content is Content.WHOLE else _release(status)


def _on_sync(status: CopyStatus, event: Event, budget: Budget) -> Action:
    if status.users is Users.LIBRARY:
        # Only the library's own process can have had it flush just now.
        return Action.PUBLISH if status.has_flush_waiting and budget.is_urgent else Action.NOTHING
    if status.content is Content.CLEAN:
        return Action.NOTHING
    # The next holder shares the copy, so rows can wait.
    return Action.DEFER if event is Event.UNLOCK and status.kind is Kind.LOG else Action.PUBLISH


def _before_child(status: CopyStatus, budget: Budget) -> Action:
    if status.content is not Content.WHOLE:
        return Action.NOTHING
    is_dear = budget.is_spent or (status.is_mapped and status.size > _LARGE_MAPPING)
    return Action.DEFER if is_dear and status.users >= Users.WRITERS and not budget.is_urgent else Action.PUBLISH


def _on_tick(status: CopyStatus, budget: Budget) -> Action:
    if status.failure and status.content is not Content.CLEAN:
        pause = min(_FIRST_RETRY_SECONDS * 2 ** min(status.failure.tries, 16), _LONGEST_RETRY_SECONDS)
        is_ready = not 0 <= status.seconds_waited < pause
    else:
        # A log that a live process has closed may be in a loop.
        is_in_use = status.users >= Users.WRITERS or (status.has_live_writer and status.kind is Kind.LOG)
        is_ready = budget.is_urgent or not is_in_use or _is_due(status)
    return _finish(status) if is_ready else Action.DEFER


def _on_recovery(status: CopyStatus) -> Action:
    if status.users is not Users.NONE or status.content is Content.CHANGING:
        return Action.NOTHING
    if status.content is Content.TORN:
        return Action.NOTHING if status.is_set_aside else Action.SET_ASIDE
    return Action.REMOVE if status.content is Content.CLEAN else Action.PUBLISH


def _finish(status: CopyStatus) -> Action:
    if status.content is Content.WHOLE:
        return Action.PUBLISH
    if status.content is Content.CHANGING and status.has_flush_waiting:
        return Action.PUBLISH_FLUSH
    return _release(status)


def _release(status: CopyStatus) -> Action:
    if status.users is not Users.NONE:
        return Action.NOTHING
    if status.content is Content.CLEAN:
        # Its writer has yet to hear of a conflict.
        return Action.NOTHING if status.failure and status.has_live_writer else Action.REMOVE
    return Action.SET_ASIDE if status.content is Content.TORN else Action.NOTHING


def _is_due(status: CopyStatus) -> bool:
    """Whether what was put off has waited long enough."""
    if status.kind in (Kind.UPDATE, Kind.DATABASE):
        guess = status.size / _GUESSED_BYTES_PER_SECOND if status.size > _TINY_FILE else 0.0
        wait = pause_after(status.publish_seconds or guess)
    else:
        wait = (_ROW_SECONDS if status.publish_seconds else _FIRST_ROW_SECONDS) * max(1, status.size / _SMALL_FILE)
        wait = max(wait, pause_after(status.publish_seconds or 0.0), status.standby_seconds / _STANDBY_SHARE)
    return not 0 <= status.seconds_waited < wait

"""Counters and injected faults, on the filesystem's side of the control channel."""

from __future__ import annotations

import errno
import os
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

# "open" is an open with O_TRUNC, and "flush" the close of a handle that was written to.
KINDS = frozenset("create open write flush truncate unlink rename mkdir rmdir link symlink".split())
# A close that no release follows within this time was that of a duplicate.
RELEASE_PATIENCE = 0.5


class CallerKilled(OSError):
    """Answers a request that is to count as never made."""


class Change(NamedTuple):
    """A mutating operation. Paths are relative to the mount; only rename and link have a target."""

    kind: str
    path: str
    target: str | None = None


@dataclass
class Trigger:
    action: str  # "fail", "pause", "kill-before" or "kill-after"
    remaining: int
    kinds: frozenset
    pattern: str
    pid: int | None
    errno: int | None = None
    repeat: bool = False
    fired: Change | None = None
    disarmed: threading.Event = field(default_factory=threading.Event)

    def fires(self, change, thread):
        if self.disarmed.is_set() or (self.fired and not self.repeat) or change.kind not in self.kinds:
            return False
        if not any(path and fnmatchcase(path, self.pattern) for path in change[1:]):
            return False
        if self.pid and not os.path.exists(f"/proc/{self.pid}/task/{thread}"):
            return False
        self.remaining -= 1
        if self.remaining <= 0:
            self.fired = self.fired or change
        return self.remaining <= 0

    def kill(self):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def before(self):
        if self.action == "pause":
            self.disarmed.wait()
        elif self.action == "fail":
            raise OSError(self.errno, "injected")
        elif self.action == "kill-before":
            self.kill()
            raise CallerKilled(errno.EIO, "the caller is dead")

    def after(self):
        if self.action == "kill-after":
            self.kill()


class Monitor:
    def __init__(self):
        self._lock = threading.Lock()
        self._counts = Counter()
        self._log = []
        self._triggers = []
        self._releases = {}

    def count(self, name, amount=1):
        with self._lock:
            self._counts[name] += amount

    @contextmanager
    def changing(self, change, thread):
        """Surround a mutation. Reply only afterwards, so that a killed caller never runs again."""
        with self._lock:
            self._log.append(change)
            due = [trigger for trigger in self._triggers if trigger.fires(change, thread)]
        for trigger in due:
            trigger.before()
        try:
            yield
        finally:
            for trigger in due:
                trigger.after()

    def expect_release(self, handle):
        """It was closed, and the backing folder changes only when its release comes."""
        self._releases[handle] = time.monotonic() + RELEASE_PATIENCE

    def released(self, handle):
        self._releases.pop(handle, None)

    # The rest is called through the control channel.

    def await_releases(self):
        while any(until > time.monotonic() for until in list(self._releases.values())):
            time.sleep(0.002)

    def counts(self):
        with self._lock:
            return self._counts.copy()

    def log(self):
        with self._lock:
            return self._log.copy()

    def reset(self):
        with self._lock:
            self._counts.clear()
            self._log.clear()

    def arm(self, settings):
        with self._lock:
            self._triggers.append(Trigger(**settings))
            return len(self._triggers) - 1

    def fired(self, index):
        return self._triggers[index].fired

    def disarm(self, index):
        self._triggers[index].disarmed.set()

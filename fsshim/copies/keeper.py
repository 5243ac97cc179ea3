"""Handing copies to the keeper: a process that publishes what the job has put off, or did not live to publish.

One keeper serves all of a user's processes that share a mount, settings and a control group. Its post is a folder in
scratch with a name for each copy. It holds a lock on the post, and ends by removing it once it is empty.
"""

from __future__ import annotations

import errno
import fcntl
import os
import sys

from ..base import settings, system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, join
from ..filesystem import host, launching, mounts, scratch
from . import liveness
from .copy import CHANGING, CLEAN, WHOLE, Copy
from .entries import APPEND, Ledger

FOLDER = "keepers"
# Notes: why a publish that nobody had asked for failed, and the ancestors of the copy's writers.
FAILURE, FAMILY = "failure", "family"

_PACKAGE = dirname(dirname(__file__))


def register(copy: Copy, ledger: Ledger) -> str:
    """Return the post. The caller holds the entry's lock."""
    family = copy.note(FAMILY) or []
    if liveness.own_name() not in family:
        copy.set_note(FAMILY, list(dict.fromkeys([*liveness.ancestry().split(), *family]))[:1000])
    view = [attempt(system.readlink, "/proc/self/ns/mnt"), attempt(mounts.read_file, "/proc/self/cgroup")]
    name = host.digest(ledger.mount, settings.current().as_variables(), view, _PACKAGE)
    post = join(copy.root, FOLDER, name)
    while not attempt(system.readlink, join(post, basename(copy.folder))):
        scratch.make_folder(dirname(post))
        with ignoring(errno.ENOENT, errno.EEXIST):  # its keeper may be leaving this instant
            system.symlink(copy.folder, join(scratch.make_folder(post), basename(copy.folder)))
    ensure_running(post)
    return post


def ensure_running(post: str) -> bool:
    """Return whether the post has a keeper. If not, try to start one, which may not last."""
    descriptor = attempt(system.open, post, os.O_RDONLY | os.O_DIRECTORY)
    if descriptor is None:
        return True
    try:
        system.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        program = join(_PACKAGE, "cli", "keeper.py")
        if system.access(program, os.R_OK) and not launching.would_end_an_upload():
            # For redis-py. The script's own folder, which comes first, is not to be trusted.
            folders = [folder for folder in sys.path[1:] if isinstance(folder, str) and folder.startswith("/")]
            arguments = ["-I", "-S", program, post, dirname(_PACKAGE), *folders]
            launching.start_detached(arguments, {3: descriptor}, {**os.environ, **settings.current().as_variables()})
        return False
    except BlockingIOError:
        return True
    finally:
        system.close(descriptor)


def tend(copy: Copy, ledger: Ledger) -> bool:
    """Publish what is due. Return whether the copy needs no more looking after. The caller holds the entry's lock."""
    if ledger.state or (ledger.target and not ledger.is_mounted()):
        return True
    is_attended = bool(copy.live_writers(ledger))
    is_written = copy.is_written(ledger)
    # A log that a live process has closed is either published, or put off because a loop reopens it.
    is_finished = not is_written and not (is_attended and ledger.access == APPEND)
    try:
        if not (is_finished or copy.is_due(ledger)):
            return False
        if not is_finished:
            copy.publish_flushed(ledger)
        state = copy.state(ledger)
        if state == WHOLE:
            copy.publish(ledger)
            copy.set_note(FAILURE, None)
        elif state == CLEAN and ledger.checksum is not None:
            # Looking for changes to a mapping reads the whole file, so that waits, or ends with the last writer.
            ledger.published_at, ledger.checksum = system.now(), ledger.checksum if is_written else None
            copy.save(ledger)
        return state != CHANGING and not (is_attended and copy.note(FAILURE)) and copy.retire(ledger)
    except OSError as error:
        if error.errno is None:
            raise
        attempt(copy.set_note, FAILURE, [error.errno, error.strerror, error.filename])
        return not is_attended and not is_written

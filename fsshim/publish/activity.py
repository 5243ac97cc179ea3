"""How this host shows that work on a mount is under way, and where work was when its process died."""

from __future__ import annotations

import contextlib
from typing import Iterator

from ..base import system
from ..base.errors import ignoring
from ..base.pathnames import join
from ..filesystem import hidden, host, mounts, scratch

NOTES = "work-v1"


def is_host_at_work(mount: mounts.Mount) -> bool:
    return host.is_held(lock_name(mount))


@contextlib.contextmanager
def noted(folder: str, token: str) -> Iterator[None]:
    """Show that work in `folder` is alive, and leave a note in scratch that outlasts it only if it dies."""
    with contextlib.closing(host.HostLock()) as alive:
        alive.acquire(token, shared=True)
        note = None
        with ignoring():  # a help to `fsshim run`; the mount alone is enough to recover
            note = join(scratch.folder(NOTES), token)
            system.symlink(folder, note)
        try:
            yield
        finally:
            with ignoring():
                if note:
                    system.unlink(note)


def noted_folders(root: str) -> Iterator[tuple[str, str]]:
    """The notes that dead processes left in a scratch folder, each with the folder it names."""
    for token in hidden.names_in(join(root, NOTES)):
        note = join(root, NOTES, token)
        with contextlib.suppress(FileNotFoundError):
            if not host.is_held(token):
                yield note, system.readlink(note)


def lock_name(mount: mounts.Mount) -> str:
    return f"work on device {mount.device}"

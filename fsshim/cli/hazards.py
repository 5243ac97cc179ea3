"""What breaks without each capability, and what fsshim does about it."""

from __future__ import annotations

from typing import NamedTuple

from ..filesystem import probe


class Hazard(NamedTuple):
    capabilities: tuple[str, ...]
    breaks: str
    # The patch that deals with it, and how.
    patch: str | None
    remedy: str | None
    not_fixed: str | None = None
    # Whether an ordinary job dies of it. Libraries have their own fallbacks for the rest.
    is_serious: bool = True


HAZARDS = (
    Hazard(
        ("flock", "fcntl", "flock-any-mode"),
        "file locks (HDF5, SQLite, model caches)",
        "fcntl",
        "takes its own lock",
        "byte ranges",
    ),
    Hazard(
        (*probe.IN_PLACE, "append", "write-after-fsync"),
        "HDF5, zip archives, SQLite, logs",
        "open",
        "uses a local copy",
    ),
    Hazard(
        probe.RENAMING,
        "checkpoints and atomic saves",
        "os",
        "copies and deletes",
    ),
    Hazard(("chmod", "utime", "xattr", "fsync", "directory-fsync"), "shutil.copy2 and fsync", "os", "skips the call"),
    Hazard(("hard-link", "symlink"), "links such as `latest`", "os", "copies, with FSSHIM_LINKS=copy", None, False),
    Hazard(("mmap",), "mapped reads (numpy.load, safetensors)", "os", "maps the file privately", None, False),
    Hazard(("unlink-open", "replace-open"), "rmtree or replace of open files", "os", "frees the name", None, False),
    Hazard(("fresh-names",), "waiting for a new name", "os", "asks the mount again", None, False),
    Hazard(("chown", "copy-xattr"), "chown and copytree", "os", "skips the call", None, False),
    Hazard(("sendfile",), "shutil.copyfile", "os", "finishes the copy", None, False),
    Hazard(("socket", "fifo"), "multiprocessing, if TMPDIR is here", "os", "uses a local disk", None, False),
    Hazard(("advisory-locks",), "writing to a locked file", "fcntl", "takes its own lock", None, False),
    Hazard(("unlink",), "deleting, and so every rename", None, None, "anything that deletes or renames"),
)

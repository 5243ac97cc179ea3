"""The probe's experiments. Each gets a name of its own to use, and compares bytes, not return codes."""

from __future__ import annotations

import errno
import mmap
import os

from ..base import system
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname
from . import mounts
from .specimens import (
    A,
    B,
    C,
    Unsupported,
    Untestable,
    closing,
    created,
    expect,
    make_folder,
    opened,
    read_uncached,
    size_of,
    soon,
    store,
    stored_bytes,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_IGNORED = {"remark": "accepted but ignored"}
# rclone holds a reader for five seconds, or until the writer closes.
_READER_SECONDS = 2.0


def random_write(path: str) -> None:
    with created(path, A + B) as file:
        attempt(system.fsync, file)  # NFS would otherwise sort the writes before sending them
        system.pwrite(file, C, 0)
        system.pwrite(file, A, 3 * len(A))
    expect(path, C + B + bytes(len(A)) + A, before=A + B)


def reopen(path: str, flags: int, result: bytes) -> None:
    with opened(store(path, A + B), flags) as file:
        system.write(file, C)
    expect(path, result, before=A + B)


def append_new(path: str) -> None:
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as file:
        system.write(file, A)
    expect(path, A)


def read_back(path: str) -> None:
    try:
        file = system.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        if error.errno:
            store(path + "-2")  # if nothing can be created, this says so
        raise
    with closing(file):
        system.write(file, A + B)
        if read_uncached(file)[: len(A)] != A:
            raise Unsupported("reads back the wrong bytes")


def read_while_writing(path: str) -> None:
    seen, reading = [], system.new_lock()

    def read() -> None:
        seen.append(attempt(stored_bytes, path))
        reading.release()

    with created(path) as file:
        reading.acquire()
        system.start_thread(read, ())
        is_shown = reading.acquire(timeout=_READER_SECONDS) and seen == [A]
        if is_shown:
            system.write(file, B)
    if not is_shown:
        soon(lambda: seen)
        raise Unsupported("shows a file only once it is closed")
    expect(path, A + B, before=A)


def write_after_fsync(path: str) -> None:
    with created(path) as file:
        attempt(system.fsync, file)  # a refused fsync is another capability
        system.write(file, B)
    expect(path, A + B, before=A)


def truncate(path: str) -> None:
    with created(path, A + B) as file:
        system.ftruncate(file, len(A))
    expect(path, A)


def _expect_name(path: str) -> None:
    if not soon(lambda: size_of(path) == len(A)):
        raise Unsupported("reports success but the file is not there")


def rename(path: str) -> None:
    system.rename(store(path), path + "-2")
    _expect_name(path + "-2")


def replace(path: str) -> None:
    # The target comes first: libfuse renames an open one out of the way, and learns of a close only later.
    store(path + "-2", A + B)
    system.rename(store(path), path + "-2")
    _expect_name(path + "-2")


def replace_open(path: str) -> None:
    with opened(store(path + "-2", A + B)):
        system.rename(store(path), path + "-2")
    _expect_name(path + "-2")


def rename_directory(path: str) -> None:
    # s3fs fails only where there is a subfolder.
    file = store(make_folder(make_folder(path) + "/folder") + "/file")
    moved = path + "-2/folder"
    try:
        # rclone loses track of a file that the kernel still remembers, so have it remembered. A real open would
        # make SMB refuse the rename.
        with opened(file, os.O_PATH) if hasattr(os, "O_PATH") else opened("/"):
            system.rename(path, path + "-2")
            is_found = soon(lambda: system.stat(path + "-2")) and attempt(holds_the_file, moved)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            with ignoring():  # s3fs remembers the file, and keeps the old folder until it has deleted that itself
                system.mkdir(dirname(file))
                mounts.refresh(file)
                system.close(system.open(file, os.O_WRONLY | os.O_CREAT, 0o600))
        raise
    if not is_found:
        attempt(system.rename, path + "-2", path)  # or rclone could not delete them
        raise Unsupported("loses track of the files in it")


def holds_the_file(folder: str) -> bool:
    return system.listdir(folder) == ["file"] and stored_bytes(folder + "/file") == A


def fresh_names(path: str) -> None:
    if not system.access(path + "-2" if _is_renamed(store(path)) else path, os.F_OK):
        raise Unsupported("a renamed file is missing for a moment")


def _is_renamed(path: str) -> bool:
    with ignoring():
        system.rename(path, path + "-2")
        return True
    return False


def unlink_open(path: str) -> None:
    store(path + "-2")  # a folder may go with its last file, and the probe's own must not
    with opened(store(make_folder(path) + "/file")):
        system.unlink(path + "/file")
        with ignoring(errno.ENOENT):
            system.rmdir(path)


def hard_link(path: str) -> None:
    system.link(store(path), path + "-2")
    _expect_name(path + "-2")


def symlink(path: str) -> None:
    system.symlink(basename(store(path)), path + "-2")
    _expect_name(path + "-2")


def chmod(path: str) -> dict[str, str] | None:
    system.chmod(store(path), 0o640)
    return None if system.stat(path).st_mode & 0o777 == 0o640 else _IGNORED


def chown(path: str) -> dict[str, str] | None:
    """To an owner that a disk would accept from us. A pipe shows whether we may give files away."""
    owner = (system.geteuid(), system.getegid())
    reading, writing = system.pipe()
    with closing(reading), closing(writing), ignoring():
        system.fchown(reading, 1, 1)
        owner = (1, 1)
    system.chown(store(path), *owner)
    return None if system.stat(path).st_uid == owner[0] else _IGNORED


def utime(path: str) -> dict[str, str] | None:
    system.utime(store(path), (1e9, 1e9))
    return None if abs(system.stat(path).st_mtime - 1e9) <= 2 else _IGNORED


def xattr(path: str) -> None:
    if not hasattr(system, "setxattr"):
        raise Untestable("not on this platform")
    system.setxattr(store(path), "user.fsshim", b"1")


def copy_xattr(path: str) -> None:
    if hasattr(system, "listxattr"):
        # A disk refuses security labels too.
        names = [name for name in attempt(system.listxattr, store(path)) or () if not name.startswith("security.")]
        copy = store(path + "-2") if names else path
        for name in names:
            system.setxattr(copy, name, system.getxattr(path, name))


def fsync(path: str) -> None:
    with created(path) as file:
        system.fsync(file)


def directory_fsync(path: str) -> None:
    with opened(dirname(path)) as folder:
        system.fsync(folder)


def shared_mmap(path: str) -> None:
    with opened(store(path)) as file:
        system.mmap(file, len(A), mmap.MAP_SHARED, mmap.PROT_READ).close()


def sendfile(path: str) -> None:
    data = A * 24  # GPFS stops after 64 KiB
    with opened(store(path, data)) as source, created(path + "-2") as target:
        sent = 0
        while sent < len(data):
            sent += (count := system.sendfile(target, source, sent, len(data)))
            if not count:
                raise Unsupported("stops early")


def socket(path: str) -> None:
    import _socket as sockets

    with opened(make_folder(path)) as folder:
        listener = sockets.socket(sockets.AF_UNIX)
        try:
            # An address has room for about a hundred bytes.
            listener.bind(f"/proc/self/fd/{folder}/s" if system.access("/proc/self/fd", os.F_OK) else f"{path}/s")
        finally:
            listener.close()


# Locks are in `lock_checks`. "unlink" has no check: clearing up after the others shows it.
CHECKS: dict[str, Callable[[str], object]] = {
    "random-write": random_write,
    "update": lambda path: reopen(path, os.O_RDWR, C + B),
    "append": lambda path: reopen(path, os.O_WRONLY | os.O_APPEND, A + B + C),
    "append-new": append_new,
    "overwrite": lambda path: reopen(path, os.O_WRONLY | os.O_TRUNC, C),
    "read-back": read_back,
    "read-while-writing": read_while_writing,
    "write-after-fsync": write_after_fsync,
    "truncate": truncate,
    "rename": rename,
    "replace": replace,
    "replace-open": replace_open,
    "rename-directory": rename_directory,
    "fresh-names": fresh_names,
    "unlink-open": unlink_open,
    "hard-link": hard_link,
    "symlink": symlink,
    "chmod": chmod,
    "chown": chown,
    "utime": utime,
    "xattr": xattr,
    "copy-xattr": copy_xattr,
    "fsync": fsync,
    "directory-fsync": directory_fsync,
    "mmap": shared_mmap,
    "sendfile": sendfile,
    "socket": socket,
    "fifo": lambda path: system.mkfifo(make_folder(path) + "/fifo"),
}

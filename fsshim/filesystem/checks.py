"""The probe's experiments. Each gets a name of its own to use, and compares bytes, not return codes.

This usually runs in the probe's process (see prober.py), so it imports nothing from fsshim.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import signal
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

LOCK_SECONDS = 3
# Larger than a page, so that the kernel cannot merge two writes into one sequential one.
A, B, C = (bytes([letter]) * 8192 for letter in b"abc")


class Unsupported(Exception):
    """The mount reported success and did something else."""


class Untestable(Exception):
    """What failed was the preparation, not the operation under test."""


def create(path: str, data: bytes = b"", mode: int = os.O_WRONLY) -> int:
    try:
        descriptor = os.open(path, mode | os.O_CREAT, 0o600)
        if data:
            os.write(descriptor, data)
    except OSError as error:
        if mode == os.O_WRONLY:
            raise Untestable(error.strerror) from error
        raise
    return descriptor


def store(path: str, data: bytes = A) -> str:
    try:
        os.close(create(path, data))
        expect(path, data)
    except (OSError, Unsupported) as error:
        raise Untestable(f"a plain write failed: {error}") from error
    return path


def expect(path: str, data: bytes) -> None:
    # On some mounts a file is finished a moment after close returns.
    for pause in (0, 0.05, 0.2, 0.75):
        time.sleep(pause)
        try:
            if _stored_bytes(path) == data:
                return
        except OSError:
            continue
    raise Unsupported("reports success but stores the wrong bytes")


def _stored_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):  # or the page cache answers with what we meant to write
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()


def _finish(descriptor: int, path: str, data: bytes) -> None:
    os.close(descriptor)
    expect(path, data)


def random_write(path: str) -> None:
    descriptor = create(path, A + B)
    try:
        os.fsync(descriptor)  # NFS would otherwise sort the writes before sending them
    except OSError:
        pass
    os.pwrite(descriptor, C, 0)
    os.pwrite(descriptor, A, 3 * len(A))
    _finish(descriptor, path, C + B + bytes(len(A)) + A)


def update(path: str) -> None:
    descriptor = os.open(store(path, A + B), os.O_RDWR)
    os.write(descriptor, C)
    _finish(descriptor, path, C + B)


def append(path: str) -> None:
    descriptor = os.open(store(path), os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, B)
    _finish(descriptor, path, A + B)


def overwrite(path: str) -> None:
    descriptor = os.open(store(path, A + B), os.O_WRONLY | os.O_TRUNC)
    os.write(descriptor, C)
    _finish(descriptor, path, C)


def read_back(path: str) -> None:
    descriptor = create(path, A + B, os.O_RDWR)
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if os.pread(descriptor, len(A), 0) != A:
        raise Unsupported("reads back the wrong bytes")


def read_while_writing(path: str) -> None:
    descriptor = create(path, A)
    seen: list[bytes] = []

    def read() -> None:
        with contextlib.suppress(OSError):
            seen.append(_stored_bytes(path))

    reader = threading.Thread(target=read)
    reader.start()
    reader.join(1)
    if seen != [A]:
        os.close(descriptor)  # rclone holds a reader until then
        reader.join()
        raise Unsupported("shows a file only once it is closed")
    os.write(descriptor, B)
    _finish(descriptor, path, A + B)


def write_after_fsync(path: str) -> None:
    descriptor = create(path, A)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # a refused fsync is another capability
    os.write(descriptor, B)
    _finish(descriptor, path, A + B)


def truncate(path: str) -> None:
    descriptor = create(path, A + B)
    os.ftruncate(descriptor, len(A))
    _finish(descriptor, path, A)


def rename(path: str) -> None:
    os.rename(store(path), path + "-2")
    expect(path + "-2", A)


def replace(path: str) -> None:
    store(path + "-2", B)
    store(path)
    time.sleep(0.05)  # libfuse renames an open target out of the way, and learns of a close only later
    os.rename(path, path + "-2")
    expect(path + "-2", A)


def rename_directory(path: str) -> None:
    os.mkdir(path)
    # rclone loses track of a file that the kernel still remembers, so have it remembered. A real open would
    # make SMB refuse the rename.
    reminder = os.open(store(path + "/file"), os.O_PATH) if hasattr(os, "O_PATH") else None
    try:
        os.rename(path, path + "-2")
        expect(path + "-2/file", A)
    finally:
        if reminder is not None:
            os.close(reminder)


def unlink(path: str) -> None:
    store(path)
    for pause in (0.005, 0.05, 0.25, 0.75):  # libfuse may have yet to hear of the close
        with contextlib.suppress(OSError):
            return os.unlink(path)
        time.sleep(pause)
    try:
        os.unlink(path)
    except PermissionError as error:  # of a file just made, as under a bucket policy that denies deletes
        raise Unsupported(f"errno {error.errno}, {error.strerror}") from error


def unlink_open(path: str) -> None:
    with open(store(path), "rb"):
        os.unlink(path)


def hard_link(path: str) -> None:
    os.link(store(path), path + "-2")
    expect(path + "-2", A)


def symlink(path: str) -> None:
    os.symlink(os.path.basename(store(path)), path + "-2")
    expect(path + "-2", A)


def chmod(path: str) -> str | None:
    os.chmod(store(path), 0o640)
    return None if os.stat(path).st_mode & 0o777 == 0o640 else "accepted but ignored"


def utime(path: str) -> str | None:
    os.utime(store(path), (1e9, 1e9))
    return None if abs(os.stat(path).st_mtime - 1e9) <= 2 else "accepted but ignored"


def xattr(path: str) -> None:
    if not hasattr(os, "setxattr"):
        raise Untestable("not on this platform")
    os.setxattr(store(path), "user.fsshim", b"1")


def fsync(path: str) -> None:
    os.fsync(create(path, A))


def directory_fsync(path: str) -> None:
    os.fsync(os.open(os.path.dirname(path), os.O_RDONLY))


def shared_mmap(path: str) -> None:
    with mmap.mmap(os.open(store(path), os.O_RDONLY), 0, mmap.MAP_SHARED, mmap.PROT_READ) as mapping:
        if mapping[:] != A:
            raise Unsupported("maps the wrong bytes")


def _lock(call: Callable[[int, int], object], descriptor: int, operation: int) -> bool:
    """Make one lock call. The alarm kills this process, since NFS can hang even on a non-blocking one."""
    signal.alarm(LOCK_SECONDS)
    try:
        call(descriptor, operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB)
        return True
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise
    finally:
        signal.alarm(0)


def _exclusion(call: Callable[[int, int], object], path: str) -> str | None:
    descriptor = create(path, A)
    if not _lock(call, descriptor, fcntl.LOCK_EX):
        raise Unsupported("refuses a lock that nobody holds")
    # Then it needs no rival, whose open rclone would hold up for five seconds.
    kept_by_kernel = _is_kept_by_kernel(descriptor)
    if not kept_by_kernel and _rival_gets_it(call, path):
        raise Unsupported("grants a lock that is already held")
    _lock(call, descriptor, fcntl.LOCK_UN)
    return "kept by the kernel" if kept_by_kernel else None


def _is_kept_by_kernel(descriptor: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{descriptor}") as description:
        return "lock:" in description.read()
    return False


def _rival_gets_it(call: Callable[[int, int], object], path: str) -> bool:
    rival = os.fork()
    if rival == 0:
        granted = False
        try:
            granted = _lock(call, os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
        finally:
            os._exit(granted)
    return bool(os.waitpid(rival, 0)[1])


def flock_any_mode(path: str) -> None:
    _lock(fcntl.flock, os.open(store(path), os.O_RDONLY), fcntl.LOCK_EX)


def lock_existing(capability: str, path: str) -> None:
    """In a folder that cannot be written, all that can be tried is a shared lock on the file being read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise Untestable(error.strerror) from error
    call = fcntl.flock if capability == "flock" else fcntl.lockf
    if _lock(call, descriptor, fcntl.LOCK_SH):
        _lock(call, descriptor, fcntl.LOCK_UN)


CHECKS: dict[str, Callable[[str], str | None]] = {
    "flock": lambda path: _exclusion(fcntl.flock, path),
    "flock-any-mode": flock_any_mode,
    "fcntl": lambda path: _exclusion(fcntl.lockf, path),
    "random-write": random_write,
    "update": update,
    "append": append,
    "overwrite": overwrite,
    "read-back": read_back,
    "read-while-writing": read_while_writing,
    "write-after-fsync": write_after_fsync,
    "truncate": truncate,
    "rename": rename,
    "replace": replace,
    "rename-directory": rename_directory,
    "unlink": unlink,
    "unlink-open": unlink_open,
    "hard-link": hard_link,
    "symlink": symlink,
    "chmod": chmod,
    "utime": utime,
    "xattr": xattr,
    "fsync": fsync,
    "directory-fsync": directory_fsync,
    "mmap": shared_mmap,
}

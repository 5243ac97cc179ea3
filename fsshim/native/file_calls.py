"""Opening, closing, looking and syncing. A function returns None to leave its call to the kernel."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import struct

from ..base import system
from ..base.errors import attempt
from ..calls import looking, metadata, opening
from ..copies import attaching, entries, takeover, writeback, writing
from ..copies.copy import Copy
from ..filesystem import descriptors, mounts, probe
from ..publish import recovery
from . import closing, locking, seccomp, subjects
from .caller import Call, as_int
from .seccomp import AT_FDCWD, AT_SYMLINK_NOFOLLOW

_STAT_SIZE, _STATX_SIZE = 144 if system.uname().machine == "x86_64" else 128, 256


# Opening and closing


def open_at(call: Call, folder: int, address: int, flags: int, permissions: int, *_: int) -> int | None:
    flags = as_int(flags)
    ours = call.undelivered.pop() if call.undelivered else _open(call, folder, address, flags, permissions)
    if ours is None:
        return None
    try:
        copy = opening.copy_behind(ours) if flags & os.O_ACCMODE else None
        return closing.hand_over(call, copy, ours, flags) if copy else call.install(ours, None, flags)
    except OSError:
        if not call.is_waiting():
            call.undelivered.append(ours)
        raise
    finally:
        if not call.undelivered:
            attempt(system.close, ours)


def _open(call: Call, folder: int, address: int, flags: int, permissions: int) -> int | None:
    target = subjects.path(call, folder, address, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
    if call.texts[address].endswith("/"):
        return None
    writes = flags & os.O_ACCMODE
    if writes or flags & os.O_CREAT:
        closing.catch_up()
        permissions &= 0o7777 & ~call.take_umask()
    return opening.open_descriptor(target, flags, permissions, needs=_needs(target, writes) if writes else ())


def _needs(target: str, access: int) -> list[str]:
    """Writes are not trapped, so a writer needs all that it might use. It may be renamed while it is open, too."""
    extras = ["rename", "mmap"] if access == os.O_RDWR else ["rename"]
    if not probe.missing(target, *probe.LIKE_A_DISK) and probe.missing(target, *extras):
        # A patched Python writes in place on such a mount, and would not see a copy.
        if system.access(target, os.F_OK) and any(writes for _, writes in descriptors.other_users(target)):
            return []
    return [*probe.LIKE_A_DISK, *extras]


def open_how(call: Call, folder: int, address: int, how: int, *_: int) -> int | None:
    flags, permissions, restrictions = struct.unpack("QQQ", call.read(how, 24))
    if restrictions:  # they have nothing to forbid in a path that goes straight down
        is_straight = subjects.path(call, folder, address) == call.absolute(folder, address)
        if not is_straight or call.texts[address][0] == "/":
            return None
    return None if flags & seccomp.NOT_A_FILE else open_at(call, folder, address, flags, permissions)


def close(call: Call, number: int, *_: int) -> None:
    target, copy = subjects.descriptor(call, number)
    if copy:
        with closing.taking_away(call, copy, number):
            if target:
                locking.sweep(call.process, target)


def map_shared(call: Call, number: int) -> None:
    """A reader needs a copy only if the mount refuses the mapping. Writers have one already."""
    target, copy = subjects.descriptor(call, number)
    if target and not copy and not call.can_write(number):
        with call.borrowed(number) as ours:
            try:
                return system.mmap(ours, 0, access=mmap.ACCESS_READ).close()
            except (OSError, ValueError) as error:
                if getattr(error, "errno", None) != errno.ENODEV:
                    return None
            with attaching.attach(target, os.O_WRONLY, entries.STREAM) as (copy, ledger):
                writing.register_with_keeper(copy, ledger)
                newer = copy.open(ledger, os.O_RDONLY)
            try:
                system.lseek(newer, system.lseek(ours, 0, os.SEEK_CUR), os.SEEK_SET)
                descriptors.redirect(ours, newer)
                call.replace(number, ours)
            finally:
                system.close(newer)


# Looking


def look(call: Call, name: str, folder: int, address: int, flags: int, *rest: int) -> int | None:
    target = subjects.path(call, folder, address, follow=not flags & AT_SYMLINK_NOFOLLOW)
    attempt(recovery.settle, target)
    local = attempt(looking.present, target)
    if local is None:
        return None
    found = ctypes.create_string_buffer(_STATX_SIZE if name == "statx" else _STAT_SIZE)
    arguments = (flags, rest[0], found) if name == "statx" else (found, flags)
    if attempt(seccomp.syscall, name, AT_FDCWD, os.fsencode(local), *arguments) is None:
        return None  # it has just been published
    call.write(rest[-1], found.raw)
    return 0


def list_folder(call: Call, number: int, address: int, size: int, *_: int) -> int | None:
    folder, _copy = subjects.descriptor(call, number)
    memory = ctypes.create_string_buffer(min(size % 2**32, 1 << 20))
    batch: dict[bytes, bytes] = {}

    def read_batch() -> list[bytes]:
        batch.clear()
        if system.lseek(ours, 0, os.SEEK_CUR) != start:
            system.lseek(ours, start, os.SEEK_SET)
        length = seccomp.syscall("getdents64", ours, memory, len(memory))
        data, at = ctypes.string_at(memory, length), 0
        while at < length:
            entry = data[at : at + int.from_bytes(data[at + 16 : at + 18], "little")]
            batch[entry[19:].partition(b"\0")[0]] = entry
            at += len(entry)
        return list(batch)

    with call.borrowed(number) as ours:
        while True:
            start = system.lseek(ours, 0, os.SEEK_CUR)
            visible = b"".join(batch[name] for name in looking.listdir(str(folder), read_batch) if name in batch)
            if visible or not batch:
                break
        try:
            call.write(address, visible)
        except OSError:
            system.lseek(ours, start, os.SEEK_SET)
            raise
    return len(visible)


# Size and durability


def truncate(call: Call, address: int, length: int, *_: int) -> int:
    target = subjects.path(call, AT_FDCWD, address)
    metadata.truncate(None, target, length, lambda: system.truncate(target, length))
    return 0


def resize(call: Call, name: str, number: int, *arguments: int) -> int | None:
    """ftruncate and fallocate. On a log's copy they are more than an append."""
    copy = subjects.descriptor(call, number)[1]
    if not copy:
        return None
    attaching.changing(copy, entries.STREAM)
    with call.borrowed(number) as ours:
        return seccomp.syscall(name, ours, *arguments)


def sync(call: Call, number: int, *_: int) -> int | None:
    target, copy = subjects.descriptor(call, number)
    closing.catch_up()
    if copy:
        with closing.remembering_failure(copy):
            writeback.sync(copy)
        return 0
    if not target or (call.can_write(number) and not probe.missing(target, "fsync")):
        return None  # rclone would take the close of our duplicate for the end of the file
    if not mounts.is_folder(target):  # `sync FILE` opens it for reading
        takeover.bring_mount_up_to_date(target)
    with call.borrowed(number) as ours:
        metadata.fsync(ours, target, lambda: system.fsync(ours))
    return 0


def sync_mapping(call: Call, address: int, *_: int) -> None:
    for line in (attempt(mounts.read_file, f"/proc/{call.thread}/maps") or b"").split(b"\n") if writing.watches else ():
        fields = line.split(None, 5)
        folder = entries.folder_holding(os.fsdecode(fields[-1])) if fields else None
        if folder and int(fields[0].partition(b"-")[0], 16) <= address < int(fields[0].partition(b"-")[2], 16):
            with closing.remembering_failure(Copy(folder)):
                writeback.sync(Copy(folder))

"""A descriptor writes straight to the mount for as long as it can. Each function here runs before one kind of call,
and moves the descriptor to a copy if the mount could not take that call. Only then is the mount probed.
"""

from __future__ import annotations

import contextlib
import errno
import os

from ..base import report, runtime, system
from ..base.errors import attempt, ignoring, is_failed_call, to_the_end
from ..copies import attaching, entries, takeover, writing
from ..copies.copy import Copy
from ..copies.ledger import STREAM, UPDATE, Ledger
from ..copies.state import Kind
from ..files import reservations, streams
from ..filesystem import descriptors, kinds, mounts, open_files, probe, versions
from ..filesystem.kinds import Quirk
from ..filesystem.open_files import STREAMING, Fate, OpenFile, State
from ..publish import recovery, transfer
from . import opening


def find(descriptor: object, writing: bool = False) -> OpenFile | None:
    """The stream behind a bare number, which the job may have closed from C and given to something else."""
    file = open_files.table.get(descriptor) if type(descriptor) is int else None
    if file and writing and file.state is State.ON_EMPTY_COPY:
        return_to_mount(file)
    if not file or file.state not in STREAMING:
        return None
    return file if descriptors.file_used_by(file.descriptor) == file.target or _has_been_left(file) else None


def is_streaming(file: OpenFile) -> bool:
    """It waits for another thread that is moving the descriptor."""
    if file.state not in STREAMING:
        return False
    with file.lock:
        return file.state in STREAMING


def size_of(file: OpenFile) -> int:
    return streams.written_size(file.descriptor)


def end_of(file: OpenFile) -> int:
    """For a bare descriptor, which may have been written from C since its size was noted."""
    return size_of(file) if file.state is State.SHARED else max(size_of(file), position_of(file))


def move_to_copy(file: OpenFile, access: str = STREAM) -> None:
    takeover.take_over(mounts.descriptor_path(file.descriptor), access, file.is_expendable)
    if is_streaming(file):
        raise report.error(errno.ESTALE, "the file was deleted or replaced while it was being written", file.target)


def before_write(file: OpenFile, at_position: bool = True) -> None:
    """A write that is not `at_position` has its offset judged by `before_write_at`."""
    if file.state is State.ON_EMPTY_COPY:
        return_to_mount(file)
    if is_streaming(file) and (runtime.process.children_started or file.process != runtime.process.id):
        _follow_relatives(file)
    if at_position and file.state in (State.SEEKED, State.SHARED):
        is_at_end = descriptors.appends(file.descriptor) or position_of(file) == size_of(file)
        if not is_at_end and probe.missing(file.target, "random-write"):
            return move_to_copy(file, UPDATE)
        with file.lock:
            file.end = None
            if file.state is State.SEEKED:
                file.state = State.SEQUENTIAL
    elif file.state is State.SEALED or (file.state is State.SYNCED and probe.missing(file.target, "write-after-fsync")):
        move_to_copy(file)


def before_write_without_room(file: OpenFile, name: object) -> None:
    """Unless it adds to the file, it would get a misleading error from the mount, or land in the wrong place."""
    if position_of(file) != system.fstat(file.descriptor).st_size or probe.missing(file.target, "append"):
        with report.naming(name if isinstance(name, (str, bytes)) else file.target):
            raise entries.no_room(file.target)
    file.state = State.SEQUENTIAL


def before_write_at(file: OpenFile, offset: int) -> None:
    """Also for a seek, where the write that follows may go unseen."""
    size = end_of(file)
    if offset != size and probe.missing(file.target, "random-write"):
        file.end = size
        move_to_copy(file, STREAM if descriptors.appends(file.descriptor) else UPDATE)


def before_read(file: OpenFile) -> bool:
    """Return False if there is nothing to read, which needs no copy and which the mount may refuse to say."""
    if file.is_readable and is_streaming(file):
        if _can_read(file) and not probe.missing(file.target, "read-back"):
            note_seek(file, size_of(file))
        elif size_of(file) or not reservations.is_own(file.target):
            move_to_copy(file)
        else:
            return False
    return True


def before_use_in_place(file: OpenFile) -> None:
    """What comes next will read or write anywhere in the file, by means that no patch sees."""
    if is_streaming(file):
        if (file.is_readable and not _can_read(file)) or probe.missing(file.target, *probe.IN_PLACE):
            move_to_copy(file)


def note_seek(file: OpenFile, end: int) -> None:
    with file.lock:
        file.end = end
        if file.state is State.SEQUENTIAL:
            file.state = State.SEEKED


def note_ended(file: OpenFile, quirk: Quirk) -> None:
    """A duplicate has been closed, which ends the upload on a mount with that quirk."""
    if kinds.has(file.target, quirk) and probe.missing(file.target, "random-write"):
        _change_state(file, State.SEALED)


def before_fsync(descriptor: int) -> None:
    target = descriptors.file_used_by(descriptor)
    numbers = streams.of(target) if target else []
    for file in map(open_files.entry_for, numbers):
        file.is_expendable = False
        _change_state(file, State.SYNCED)
    # A duplicate, such as standard output, is written with no warning.
    if target and reservations.is_own(target) and set(descriptors.own_on_file(target)) - set(numbers):
        if probe.missing(target, "write-after-fsync"):
            takeover.try_to_take_over(target)


def before_lock(descriptor: int, needs_reading: bool = False) -> None:
    """Before a lock is taken or released. An upload would hide its bytes from the next holder, or undo the last one's.

    `needs_reading` is for a shared fcntl lock.
    """
    file = find(descriptor)
    if file and reservations.is_own(file.target) and probe.missing(file.target, "append"):
        takeover.try_to_take_over(file.target)
        if file.state is State.ON_COPY and not system.fstat(descriptor).st_size:
            file.state = State.ON_EMPTY_COPY
    elif file and needs_reading and file.is_readable and not _can_read(file):
        move_to_copy(file)


def return_to_mount(file: OpenFile) -> None:
    """The first write is about to be made. If the file is still empty and nobody shares it, it needs no copy."""
    copy = attaching.copy_behind(file.descriptor)
    if copy:
        with ignoring(errno.EDEADLK), copy.locked() as ledger:
            if ledger and ledger.target and _is_unused(file, copy, ledger):
                is_log = ledger.kind is Kind.LOG  # which another host may be replacing
                turn = recovery.publish_lock(ledger.target) if is_log else contextlib.nullcontext()
                with turn, reservations.reserving(ledger.target) as is_granted:
                    if is_granted and _may_be_overwritten(copy, ledger):
                        _stream_in_place_of(file, copy, ledger)
    if file.state is State.ON_EMPTY_COPY:
        file.state = State.ON_COPY


def _is_unused(file: OpenFile, copy: Copy, ledger: Ledger) -> bool:
    if file.state is not State.ON_EMPTY_COPY or system.fstat(file.descriptor).st_size or position_of(file):
        return False
    if entries.folders_for(str(ledger.target)) != [copy.folder]:
        return False
    return not copy.is_shared(ledger, file.descriptor) and not writing.may_be_inherited(copy)


def _may_be_overwritten(copy: Copy, ledger: Ledger) -> bool:
    """An open that truncates has given up what the mount held. Another host may have written the file since."""
    stored = versions.version_of(str(ledger.target))
    return not stored or not stored.size or (ledger.expendable and copy.is_current(ledger))


def _stream_in_place_of(file: OpenFile, copy: Copy, ledger: Ledger) -> None:
    target = mounts.place(str(ledger.target))
    flags = descriptors.flags_of(file.descriptor) & os.O_APPEND | os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    attempt(transfer.clear_the_way, target)
    opened: list[int] = []

    def switch() -> None:
        with copy.retiring():  # until now a signal handler could use the copy
            if _is_unused(file, copy, ledger):
                with file.lock:
                    descriptors.redirect(file.descriptor, opened[0])
                    file.state, file.target, file.is_expendable = State.SEQUENTIAL, target, True
            if file.state in STREAMING:
                takeover.offer(target)
                copy.remove(ledger)

    try:
        if attempt(opening.open_stream, target, flags, ledger.permissions, opened) is not None:
            with ignoring(errno.EMFILE, errno.ENFILE):
                to_the_end(switch)
    finally:
        for stream in opened:
            streams.forget(stream)
            attempt(system.close, stream)  # rclone answers the close of an empty file's duplicate with an error


def _follow_relatives(file: OpenFile) -> None:
    """A child may have been given the descriptor, or this process is that child."""
    if _has_been_left(file):
        if descriptors.appends(file.descriptor):
            return to_the_end(lambda: _open_again(file))
        if _is_out_of_use(file):
            raise _cannot_follow(file)
    if file.fate is Fate.CLOSED_BY_OPENER:
        file.tell_relatives(Fate.IN_USE)
    is_child, has_new_child = file.process != runtime.process.id, file.children_seen != runtime.process.children_started
    if kinds.has(file.target, Quirk.UPLOAD_BLOCKS_NAME):
        if (is_child or has_new_child) and not _is_uploading(file):
            _change_state(file, State.SEALED)
    elif has_new_child and not is_child:
        if kinds.has(file.target, Quirk.CHILD_CLOSE_ENDS_UPLOAD):
            if size_of(file) or any(descriptors.other_users(file.target)):
                note_ended(file, Quirk.CHILD_CLOSE_ENDS_UPLOAD)
        file.children_seen = runtime.process.children_started


def _has_been_left(file: OpenFile) -> bool:
    return file.fate is Fate.MOVED_TO_COPY or (file.fate is Fate.CLOSED_BY_OPENER and _is_out_of_use(file))


def _is_out_of_use(file: OpenFile) -> bool:
    """Whether the file goes on elsewhere: in a copy, or under a name that it was copied to."""
    if entries.indexed_folder(file.target):
        return True
    return descriptors.is_deleted(file.descriptor) and bool(probe.missing(file.target, "rename"))


def _open_again(file: OpenFile) -> None:
    """An appender has no position of its own, so any descriptor for the same name will do."""
    if file.state in STREAMING:
        file.state = State.PLAIN
        descriptors.disable([file.descriptor])
    flags = os.O_APPEND | os.O_CLOEXEC | (os.O_RDWR if file.is_readable else os.O_WRONLY)
    try:
        newer = opening.open_descriptor(file.target, flags, 0, can_move_to_copy=True)
    except OSError as error:
        raise _cannot_follow(file) if is_failed_call(error, errno.ENOENT) else error from None
    if newer is None:
        raise _cannot_follow(file)
    with transfer.closing(newer):
        descriptors.redirect(file.descriptor, newer)
        file.state = State.SEQUENTIAL if streams.has(newer) else State.ON_COPY
        file.process, file.shared_byte = runtime.process.id, None
        streams.forget(newer)


def _cannot_follow(file: OpenFile) -> OSError:
    reason = "a forked relative has moved the file, which this descriptor cannot follow; open it anew"
    return report.error(errno.ESTALE, reason, file.target)


def _is_uploading(file: OpenFile) -> bool:
    """This changes nothing, and Mountpoint accepts it only during an upload."""
    with ignoring(errno.EPERM):
        system.fchown(file.descriptor, -1, -1)
        return True
    return False


def _change_state(file: OpenFile, state: State) -> None:
    with file.lock:
        if file.state in STREAMING and file.state not in (State.SEALED, State.SHARED):
            file.state = state


def position_of(file: OpenFile) -> int:
    return system.lseek(file.descriptor, 0, os.SEEK_CUR)


def _can_read(file: OpenFile) -> bool:
    return bool(descriptors.flags_of(file.descriptor) & os.O_RDWR)

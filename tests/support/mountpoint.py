"""Mountpoint for Amazon S3, after the source of release 1.24.

- A handle reads or writes, never both. A file has many readers or one writer.
- An object appears when its upload ends: at fsync, or at any close by the process that opened it.
- If the file is empty or another process closes it, the handle is only flushed. Its next write revives it. Otherwise
  the upload ends at the release, which comes after close has returned, or at the next open.
- A new folder is local to the mount until a file in it is uploaded. Then it goes with its last object.

Kinder than the product: a reader outlives a delete, and a folder stays while a file in it is being written.
"""

from __future__ import annotations

import ctypes
import os
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from errno import EBADF, EINVAL, EIO, EPERM
from pathlib import Path

from support import lowlevel
from support.monitor import CallerKilled
from support.mountpoint_names import Inode, MountpointNames
from support.passthrough import refuse


@dataclass(eq=False)
class Handle:
    inode: Inode
    fd: int
    writes: bool
    opener: int
    size: int = 0
    stored: int | None = None  # how much of an incremental upload the bucket has
    has_written: bool = False
    has_times: bool = False
    is_flushed: bool = False
    has_ended: bool = False
    failure: int | None = None


def process_of(thread):
    with suppress(OSError):
        return Path(f"/proc/{thread}/status").read_text().partition("Tgid:")[2].split()[0]
    return None


def are_one_process(first, second):
    """From another PID namespace, every caller is thread 0."""
    return first == second or None is not process_of(first) == process_of(second)


class Mountpoint(MountpointNames):
    def create(self, request, parent, name, mode, info):
        refuse(self.profile.upload)
        refuse(EINVAL, info[0].flags & os.O_DSYNC)
        inode = self._make(request, parent, name, is_folder=False)
        with self._lock:
            self._open(request, inode, info[0])
            return lowlevel.reply_create(request, self._entry_of(inode), info)

    def open(self, request, number, info):
        refuse(EINVAL, info[0].flags & os.O_DSYNC)
        with self._changing(request, "open", (number,)) if info[0].flags & os.O_TRUNC else nullcontext(), self._lock:
            self._open(request, self._current(number), info[0])
        return lowlevel.reply_open(request, info)

    def _open(self, request, inode, info):
        access, truncates = info.flags & os.O_ACCMODE, bool(info.flags & os.O_TRUNC)
        is_new = inode.is_local and not inode.writer
        may_write = is_new or not (self.profile.overwrite if truncates else self.profile.reopen)
        writes = access == os.O_WRONLY or (
            access == os.O_RDWR and may_write and bool(is_new or truncates or info.flags & os.O_APPEND)
        )
        refuse(EPERM, not may_write if writes else is_new)
        refuse(self.profile.upload, writes)
        rivals = [*filter(None, [inode.writer]), *(inode.readers if writes else ())]
        refuse(EPERM, any(not rival.is_flushed or self.profile.open_awaits_release for rival in rivals))
        if inode.writer:
            self._end_upload(inode.writer)
        fd = self.bucket.start_upload() if writes else os.open(self.bucket.path(inode.key), os.O_RDONLY)
        handle = self.handles[fd] = Handle(inode, fd, writes, lowlevel.caller(request)[0].thread)
        if writes:
            if not is_new and not truncates:
                handle.size = handle.stored = self.bucket.head(inode.key).st_size
            inode.writer, inode.readers = handle, set()
            self._set_local(inode, True)
        else:
            inode.readers.add(handle)
        info.fh, info.direct_io = fd, writes or bool(self.profile.shared_mmap)

    def _revive(self, handle):
        refuse(EBADF, handle.is_flushed and handle is not handle.inode.writer and handle not in handle.inode.readers)
        handle.is_flushed = False

    def read(self, request, number, size, offset, info):
        handle = self.handles[info[0].fh]
        with self._lock:
            refuse(EBADF, handle.writes)
            self._revive(handle)
            self._current(number)
        data = os.pread(handle.fd, size, offset)
        self.monitor.count("bytes_read", len(data))
        return lowlevel.reply_buf(request, data, len(data))

    def write(self, request, number, address, size, offset, info):
        handle = self.handles[info[0].fh]
        with self._lock:
            refuse(EBADF, not handle.writes)
            self._revive(handle)
            refuse(handle.failure)
            refuse(EIO, handle.has_ended)
        with self._or_abort(handle):
            refuse(EINVAL, offset != handle.size)
            with self._changing(request, "write", (number,)):
                written = os.pwrite(handle.fd, (ctypes.c_char * size).from_address(address), offset)
                handle.size, handle.has_written = offset + written, True
                self.monitor.count("bytes_written", written)
        return lowlevel.reply_write(request, written)

    def flush(self, request, number, info):
        self.locks.closed(number, info)
        handle = self.handles[info[0].fh]
        refuse(handle.failure)
        if handle.writes and not handle.has_ended:
            if handle.has_written and are_one_process(handle.opener, lowlevel.caller(request)[0].thread):
                with self._or_abort(handle), self._changing(request, "flush", (number,)):
                    self._end_upload(handle)
            elif self.profile.reopen:
                self.monitor.expect_release(handle)
            else:
                self._commit(handle)
        handle.is_flushed = True

    def fsync(self, request, number, data_only, info):
        handle = self.handles[info[0].fh]
        refuse(handle.failure)
        if handle.writes and not handle.has_ended:
            with self._or_abort(handle), self._changing(request, "flush", (number,)):
                self._end_upload(handle) if self.profile.reopen else self._commit(handle)

    def release(self, request, number, info):
        handle = self.handles[info[0].fh]
        if not handle.has_ended and (handle.writes or self.profile.open_awaits_release):
            time.sleep(self.profile.release_delay)
        with self._lock:
            handle.inode.readers.discard(handle)
            with suppress(OSError):  # nobody hears of it
                if handle.writes:
                    self._end_upload(handle)
            os.close(self.handles.pop(handle.fd).fd)

    def _commit(self, handle):
        inode = handle.inode
        with self._lock:
            if handle.stored is None:
                old = self.bucket.head(inode.key)  # Mountpoint shows one owner, so an overwrite changes none
                owner = (
                    (old.st_uid, old.st_gid) if old else (inode.shown.get("st_uid", -1), inode.shown.get("st_gid", -1))
                )
                os.fchown(handle.fd, *owner)
                inode.etag = self.bucket.put(inode.key, handle.fd)
                # The object is that very file now, and later writes must stay out of sight.
                fresh = self.bucket.start_upload()
                os.dup2(fresh, handle.fd, inheritable=False)
                os.close(fresh)
            elif handle.size > handle.stored:
                inode.etag = self.bucket.append(inode.key, handle.fd, handle.stored, inode.etag)
            handle.stored = handle.size
            self._note_stored(inode)

    def _end_upload(self, handle):
        with self._lock:
            if not handle.has_ended:
                try:
                    self._commit(handle)
                finally:
                    self._drop_writer(handle)

    def _drop_writer(self, handle):
        inode = handle.inode
        handle.has_ended, inode.writer = True, None
        self._set_local(inode, False)
        if status := self.bucket.head(inode.key):
            inode.status, inode.shown = status, inode.shown if handle.has_times else {}
        self.monitor.released(handle)

    @contextmanager
    def _or_abort(self, handle):
        """An error throws the upload away, and later calls repeat it. A request of a killed caller never came."""
        try:
            yield
        except CallerKilled:
            raise
        except OSError as error:
            with self._lock:
                handle.failure = error.errno
                if not handle.has_ended:
                    self._drop_writer(handle)
            raise

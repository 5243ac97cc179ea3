"""A FUSE filesystem that passes through to a backing folder and refuses what its profile names."""

import ctypes
import errno
import os
import platform
import stat
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from support import lowlevel
from support.monitor import Change
from support.nodes import Nodes
from support.profiles import LANDS_AT_END
from support.remote_locks import RELEASE_DELAY, RemoteLocks

MAX_WRITE = 1 << 20
SYS_OPENAT, SYS_SENDFILE = {"x86_64": ("257", "40"), "aarch64": ("56", "71")}.get(platform.machine(), (None, None))

# The kernel asks for this attribute before every write.
CAPABILITY = b"security.capability"


@dataclass
class Handle:
    node: object
    appends: bool  # the file had contents when it was opened
    writable: bool
    dirty: bool = False
    synced: bool = False


def refuse(code, when=True):
    if code and when:
        raise OSError(code, "refused by the profile")


def system_call_of(request):
    """The number and arguments of the call that caused a request, which the request itself does not carry."""
    call = ["running"]
    while call == ["running"]:
        call = Path(f"/proc/{lowlevel.caller(request)[0].thread}/syscall").read_text().split()
    return call


def opens_existing_read_write(request):
    call = system_call_of(request)
    return call[0] == SYS_OPENAT and int(call[3], 16) & (os.O_ACCMODE | os.O_CREAT) == os.O_RDWR


def nanoseconds(timespec):
    return timespec.tv_sec * 10**9 + timespec.tv_nsec


class Passthrough:
    def __init__(self, profile, backing, monitor):
        self.profile = profile
        self.backing = backing
        self.monitor = monitor
        self.nodes = Nodes(backing)
        self.locks = RemoteLocks(profile, self.nodes)
        self.handles = {}
        self.listings = {}

    def handlers(self):
        own = {name: getattr(self, name) for name in lowlevel.HANDLERS if hasattr(self, name)}
        return {**own, **self.locks.handlers()}

    def on_request(self, name, arguments):
        if name == "forget" or (name == "getxattr" and arguments[1] == CAPABILITY):
            return
        self.monitor.count(name)
        # Nobody waits for a release, so delaying it would only keep locks held after close().
        if self.profile.latency and not name.startswith("release"):
            time.sleep(self.profile.latency)

    def init(self, _, connection):
        connection[0].max_write = MAX_WRITE

    # Shared steps

    def _path(self, number, name=None):
        path = self.nodes[number].path
        return path if name is None else f"{path}/{os.fsdecode(name)}"

    def _shown(self, number, name=None):
        path = os.readlink(self._path(number)).removesuffix(" (deleted)")
        if name is not None:
            path = f"{path}/{os.fsdecode(name)}"
        return path[len(self.backing) + 1 :]

    def _changing(self, request, kind, *places):
        change = Change(kind, *(self._shown(*place) for place in places))
        return self.monitor.changing(change, lowlevel.caller(request)[0].thread)

    def _entry(self, path, flags=os.O_NOFOLLOW):
        node, status = self.nodes.remember(os.open(path, os.O_PATH | flags))
        entry = lowlevel.Entry(
            node.number, attr_timeout=self.profile.attr_timeout, entry_timeout=self.profile.entry_timeout
        )
        self._describe(node, lowlevel.fill_stat(entry.attr, status))
        return entry

    def _describe(self, node, status):
        """The place for a quirk to change what stat says."""

    def _is_open(self, path):
        """Through this mount. The release that follows a close is given a moment to arrive."""
        node = self.nodes.find(os.lstat(path))
        deadline = time.monotonic() + 3 * RELEASE_DELAY
        while node and node.handles and time.monotonic() < deadline:
            time.sleep(0.001)
        return bool(node and node.handles)

    def _give_to_caller(self, request, path):
        caller = lowlevel.caller(request)[0]
        if caller.uid != os.geteuid():
            os.lchown(path, caller.uid, caller.gid)

    def _reply_made(self, request, parent, name):
        self._give_to_caller(request, self._path(parent, name))
        return lowlevel.reply_entry(request, self._entry(self._path(parent, name)))

    # Names

    def lookup(self, request, parent, name):
        try:
            entry = self._entry(self._path(parent, name))
        except FileNotFoundError:
            if self.profile.open_missing_rw:
                refuse(self.profile.open_missing_rw, opens_existing_read_write(request))
            if not self.profile.negative_timeout:
                raise
            entry = lowlevel.Entry(0, entry_timeout=self.profile.negative_timeout)
        return lowlevel.reply_entry(request, entry)

    def forget(self, request, number, lookups):
        self.nodes.forget(number, lookups)
        return lowlevel.reply_none(request)

    def mknod(self, request, parent, name, mode, device):
        refuse(self.profile.special_files, not stat.S_ISREG(mode))
        with self._changing(request, "create", (parent, name)):
            os.mknod(self._path(parent, name), mode, device)
        return self._reply_made(request, parent, name)

    def mkdir(self, request, parent, name, mode):
        with self._changing(request, "mkdir", (parent, name)):
            os.mkdir(self._path(parent, name), mode)
        return self._reply_made(request, parent, name)

    def symlink(self, request, contents, parent, name):
        refuse(self.profile.symlink)
        with self._changing(request, "symlink", (parent, name)):
            os.symlink(contents, self._path(parent, name))
        return self._reply_made(request, parent, name)

    def link(self, request, number, parent, name):
        refuse(self.profile.link)
        with self._changing(request, "link", (number,), (parent, name)):
            # With a directory descriptor Python calls linkat, which follows the link in /proc.
            os.link(self._path(number), name, dst_dir_fd=self.nodes[parent].fd)
        return lowlevel.reply_entry(request, self._entry(self._path(parent, name)))

    def readlink(self, request, number):
        return lowlevel.reply_readlink(request, os.readlink(b"", dir_fd=self.nodes[number].fd))

    def unlink(self, request, parent, name):
        refuse(self.profile.unlink)
        if self.profile.unlink_open:
            node = self.nodes.find(os.lstat(self._path(parent, name)))
            refuse(self.profile.unlink_open, node and node.handles)
        refuse(self.profile.unlink_busy, self.profile.unlink_busy and self._is_open(self._path(parent, name)))
        with self._changing(request, "unlink", (parent, name)):
            os.unlink(self._path(parent, name))

    def rmdir(self, request, parent, name):
        with self._changing(request, "rmdir", (parent, name)):
            os.rmdir(self._path(parent, name))

    def rename(self, request, parent, name, new_parent, new_name, flags):
        source, target = self._path(parent, name), self._path(new_parent, new_name)
        refuse(self.profile.rename)
        refuse(errno.EINVAL, flags)  # as on NFS and most FUSE mounts, callers fall back to a plain rename
        if self.profile.rename_full_directory and stat.S_ISDIR(os.lstat(source).st_mode):
            refuse(self.profile.rename_full_directory, os.listdir(source))
        with suppress(FileNotFoundError):
            os.lstat(target)
            refuse(self.profile.rename_onto_existing)
            refuse(self.profile.rename_onto_open, self.profile.rename_onto_open and self._is_open(target))
        with self._changing(request, "rename", (parent, name), (new_parent, new_name)):
            os.rename(source, target)

    # Contents

    def create(self, request, parent, name, mode, info):
        path = self._path(parent, name)
        with self._changing(request, "create", (parent, name)):
            fd = self._open_backing(path, info[0].flags, mode)
        entry = self._entry(f"/proc/self/fd/{fd}", flags=0)
        self._add_handle(entry.node, fd, info[0])
        self._give_to_caller(request, path)
        return lowlevel.reply_create(request, entry, info)

    def open(self, request, number, info):
        flags = info[0].flags & ~os.O_NOFOLLOW
        refuse(self.profile.overwrite, flags & os.O_TRUNC)
        with self._changing(request, "open", (number,)) if flags & os.O_TRUNC else nullcontext():
            fd = self._open_backing(self._path(number), flags)
        self._add_handle(number, fd, info[0])
        return lowlevel.reply_open(request, info)

    def _open_backing(self, path, flags, mode=0):
        refuse(self.profile.upload, flags & (os.O_ACCMODE | os.O_CREAT))
        # Each write says whether it appends, and libfuse's buffers are not aligned for O_DIRECT.
        fd = os.open(path, flags & ~(os.O_APPEND | os.O_DIRECT), mode)
        if self.profile.reopen and flags & os.O_ACCMODE and os.fstat(fd).st_size:
            os.close(fd)
            refuse(self.profile.reopen)
        return fd

    def _add_handle(self, number, fd, info):
        node, writable = self.nodes[number], bool(info.flags & os.O_ACCMODE)
        self.handles[fd] = Handle(node, appends=os.fstat(fd).st_size > 0, writable=writable)
        node.handles.add(fd)
        info.fh = fd
        # Without the page cache the kernel refuses shared mmap, and cannot answer a read by itself.
        info.direct_io = bool(self.profile.shared_mmap or (self.profile.read_back and writable))

    def read(self, request, number, size, offset, info):
        fd = info[0].fh
        refuse(self.profile.read_back, self.handles[fd].writable)
        data = os.pread(fd, size, offset)
        self.monitor.count("bytes_read", len(data))
        return lowlevel.reply_buf(request, data, len(data))

    def write(self, request, number, address, size, offset, info):
        fd, profile = info[0].fh, self.profile
        handle = self.handles[fd]
        at_end = info[0].flags & os.O_APPEND or profile.random_write == LANDS_AT_END
        refuse(profile.write_after_fsync, handle.synced)
        if profile.random_write and not at_end:
            refuse(profile.random_write, offset != os.fstat(fd).st_size)
        refuse(profile.append, handle.appends)
        if profile.sendfile and offset >= 1 << 16:
            refuse(profile.sendfile, system_call_of(request)[0] == SYS_SENDFILE)
        data = (ctypes.c_char * size).from_address(address)
        with self._changing(request, "write", (number,)):
            written = os.pwritev(fd, [data], offset, os.RWF_APPEND if at_end else 0)
            handle.dirty = True
            self.monitor.count("bytes_written", written)
        return lowlevel.reply_write(request, written)

    def flush(self, request, number, info):
        self.locks.closed(number, info)
        handle = self.handles[info[0].fh]
        if handle.dirty:
            handle.dirty = False
            with self._changing(request, "flush", (number,)):
                pass

    def fsync(self, request, number, data_only, info):
        # The backing folder need not survive a power cut, so the tests are spared a real fsync.
        refuse(self.profile.fsync)
        self.handles[info[0].fh].synced = True

    def release(self, request, number, info):
        fd = info[0].fh
        time.sleep(self.profile.release_delay)
        self._released(self.handles[fd].node, fd)
        self.handles.pop(fd).node.handles.remove(fd)
        os.close(fd)

    def _released(self, node, fd):
        """The place for a quirk to act on the end of a handle."""

    # Directories

    def opendir(self, request, number, info):
        info[0].fh = os.open(self._path(number), os.O_RDONLY | os.O_DIRECTORY)
        return lowlevel.reply_open(request, info)

    def readdir(self, request, number, size, offset, info):
        fd = info[0].fh
        if offset == 0 or fd not in self.listings:
            self.listings[fd] = self._list(fd)
        listing, buffer, used = self.listings[fd], ctypes.create_string_buffer(size), 0
        for index in range(offset, len(listing)):
            end = ctypes.addressof(buffer) + used
            needed = lowlevel.add_direntry(request, end, size - used, *listing[index], index + 1)
            if used + needed > size:
                break
            used += needed
        return lowlevel.reply_buf(request, buffer, used)

    def _list(self, fd):
        itself = lowlevel.Stat(st_ino=os.fstat(fd).st_ino, st_mode=stat.S_IFDIR)
        listing = [(b".", itself), (b"..", itself)]
        for entry in os.scandir(fd):
            kind = 0  # unknown, which makes the caller ask
            if not entry.is_symlink():
                kind = stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0
            listing.append((os.fsencode(entry.name), lowlevel.Stat(st_ino=entry.inode(), st_mode=kind)))
        return listing

    def fsyncdir(self, request, number, data_only, info):
        refuse(self.profile.fsync)

    def releasedir(self, request, number, info):
        self.listings.pop(info[0].fh, None)
        os.close(info[0].fh)

    # Metadata

    def getattr(self, request, number, info):
        status = lowlevel.fill_stat(lowlevel.Stat(), os.fstat(self.nodes[number].fd))
        if self.profile.size_hidden and any(h.dirty and h.node.number == number for h in list(self.handles.values())):
            status.st_size = 0
        self._describe(self.nodes[number], status)
        return lowlevel.reply_attr(request, status, self.profile.attr_timeout)

    def setattr(self, request, number, wanted, fields, info):
        path, wanted = self._path(number), wanted[0]
        if fields & lowlevel.SET_SIZE:
            refuse(self.profile.truncate)
            refuse(self.profile.truncate_nonzero, wanted.st_size)
            with self._changing(request, "truncate", (number,)):
                os.truncate(info[0].fh if info else path, wanted.st_size)
        elif fields & (lowlevel.SET_ATIME | lowlevel.SET_MTIME):
            refuse(self.profile.utime)
            self._set_times(path, wanted, fields)
        if fields & lowlevel.SET_MODE:
            refuse(self.profile.chmod)
            os.chmod(path, stat.S_IMODE(wanted.st_mode))
        if fields & (lowlevel.SET_UID | lowlevel.SET_GID):
            refuse(self.profile.chown)
            uid = wanted.st_uid if fields & lowlevel.SET_UID else -1
            os.chown(path, uid, wanted.st_gid if fields & lowlevel.SET_GID else -1)
        return self.getattr(request, number, info)

    def _set_times(self, path, wanted, fields):
        if fields & lowlevel.SET_ATIME_NOW and fields & lowlevel.SET_MTIME_NOW:
            return os.utime(path)
        old = os.stat(path)
        atime = nanoseconds(wanted.st_atimespec) if fields & lowlevel.SET_ATIME else old.st_atime_ns
        mtime = nanoseconds(wanted.st_mtimespec) if fields & lowlevel.SET_MTIME else old.st_mtime_ns
        return os.utime(path, ns=(atime, mtime))

    def access(self, request, number, mask):
        refuse(errno.EACCES, not os.access(self._path(number), mask))

    def statfs(self, request, number):
        status = os.statvfs(self.backing)
        names = "f_bsize f_frsize f_blocks f_bfree f_bavail f_files f_ffree f_namemax".split()
        space = {name: getattr(status, name) for name in names} | dict(self.profile.space)
        return lowlevel.reply_statfs(request, lowlevel.Statvfs(**space))

    def setxattr(self, request, number, name, address, size, flags):
        refuse(self.profile.xattr)
        os.setxattr(self._path(number), name, ctypes.string_at(address, size), flags)

    def removexattr(self, request, number, name):
        refuse(self.profile.xattr)
        os.removexattr(self._path(number), name)

    def getxattr(self, request, number, name, size):
        refuse(errno.ENODATA, name == CAPABILITY)
        refuse(self.profile.xattr)
        return self._reply_sized(request, os.getxattr(self._path(number), name), size)

    def listxattr(self, request, number, size):
        refuse(self.profile.xattr)
        names = b"".join(name + b"\0" for name in self._attribute_names(number))
        return self._reply_sized(request, names, size)

    def _attribute_names(self, number):
        return map(os.fsencode, os.listxattr(self._path(number)))

    def _reply_sized(self, request, value, size):
        if size == 0:
            return lowlevel.reply_xattr(request, len(value))
        refuse(errno.ERANGE, len(value) > size)
        return lowlevel.reply_buf(request, value, len(value))

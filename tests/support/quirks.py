"""Ways of misbehaving that are more than a refusal. A profile names those that it wants."""

import errno
import os
import time
from collections import defaultdict
from contextlib import suppress

from support import lowlevel
from support.mountpoint import Mountpoint as Mountpoint
from support.passthrough import Passthrough, refuse


def filesystem_for(profile):
    return type("Model", (*(globals()[name] for name in profile.quirks), Passthrough), {})


class LateSize(Passthrough):
    """HDFS: a file's size stays as it was until its writer is released, which is after close has returned."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._sizes_at_open = {}

    def _add_handle(self, number, fd, info):
        super()._add_handle(number, fd, info)
        if self.handles[fd].writable:
            self._sizes_at_open[self.nodes[number], fd] = os.fstat(fd).st_size

    def _describe(self, node, status):
        for (written, _), size in list(self._sizes_at_open.items()):
            if written is node:
                status.st_size = min(status.st_size, size)

    def _released(self, node, fd):
        self._sizes_at_open.pop((node, fd), None)


class HdfsStreams(Passthrough):
    """HDFS: a handle goes one way, the page cache is on, and a truncate to any size but 0 does nothing."""

    def _add_handle(self, number, fd, info):
        super()._add_handle(number, fd, info)
        info.direct_io = False
        if info.flags & os.O_ACCMODE == os.O_RDWR and self.handles[fd].appends:
            self.handles[fd].writable = False

    def write(self, request, number, address, size, offset, info):
        refuse(errno.EINVAL, not self.handles[info[0].fh].writable)
        return super().write(request, number, address, size, offset, info)

    def setattr(self, request, number, wanted, fields, info):
        if fields & lowlevel.SET_SIZE and wanted[0].st_size:
            return self.getattr(request, number, info)
        return super().setattr(request, number, wanted, fields, info)


class StaleObjects(Passthrough):
    """gcsfuse: a file that another host has rewritten is stale for a minute, or until a folder is listed."""

    SECONDS = 60

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._seen = {}

    def _version(self, node):
        status = os.fstat(node.fd)
        return status.st_size, status.st_mtime_ns

    def _refuse_if_stale(self, node):
        version, until = self._seen.get(node.number, (None, 0))
        refuse(errno.ESTALE, until > time.monotonic() and version != self._version(node))

    def _is_being_written(self, node):
        return any(handle.writable and handle.node is node for handle in list(self.handles.values()))

    def _see(self, node):
        self._seen[node.number] = (self._version(node), time.monotonic() + self.SECONDS)

    def _add_handle(self, number, fd, info):
        super()._add_handle(number, fd, info)
        node = self.nodes[number]
        if self.handles[fd].writable or self._seen.get(node.number, (None, 0))[1] < time.monotonic():
            self._see(node)

    def _released(self, node, fd):
        if self.handles[fd].writable:
            self._see(node)

    def open(self, request, number, info):
        if info[0].flags & os.O_TRUNC and not self._is_being_written(self.nodes[number]):
            self._refuse_if_stale(self.nodes[number])
        return super().open(request, number, info)

    def read(self, request, number, size, offset, info):
        if not self._is_being_written(self.nodes[number]):
            self._refuse_if_stale(self.nodes[number])
        return super().read(request, number, size, offset, info)

    def setattr(self, request, number, wanted, fields, info):
        self._seen.pop(number, None)
        return super().setattr(request, number, wanted, fields, info)

    def readdir(self, request, number, size, offset, info):
        self._seen.clear()
        return super().readdir(request, number, size, offset, info)


class SillyRename(Passthrough):
    """NFS: an open file that loses its name becomes .nfsXXXX, which cannot be touched until it is closed."""

    def _set_aside(self, parent, name):
        path = self._path(parent, name)
        if os.path.isdir(path) or not os.path.lexists(path) or not self._is_open(path):
            return False
        refuse(errno.EBUSY, name.startswith(b".nfs"))
        os.rename(path, self._path(parent, f".nfs{os.lstat(path).st_ino:016x}"))
        return True

    def unlink(self, request, parent, name):
        if not self._set_aside(parent, name):
            super().unlink(request, parent, name)

    def rename(self, request, parent, name, new_parent, new_name, flags):
        refuse(errno.EINVAL, flags)
        refuse(errno.EBUSY, name.startswith(b".nfs") and self._is_open(self._path(parent, name)))
        self._set_aside(new_parent, new_name)
        super().rename(request, parent, name, new_parent, new_name, flags)

    def rmdir(self, request, parent, name):
        for entry in os.scandir(self._path(parent, name)):
            with suppress(FileNotFoundError):
                if entry.name.startswith(".nfs"):
                    self._is_open(entry.path)  # lets the release of a file just closed arrive
        super().rmdir(request, parent, name)

    def _released(self, node, fd):
        path = os.readlink(node.path)
        if node.handles == {fd} and os.path.basename(path).startswith(".nfs"):
            with suppress(FileNotFoundError):
                os.unlink(path)


class RenameLag(Passthrough):
    """For a moment after a rename, the new name is missing and the old folder is busy."""

    SECONDS = 0.3

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._until = {}

    def _lags(self, *what):
        return self._until.get(what, 0) > time.monotonic()

    def rename(self, request, parent, name, new_parent, new_name, flags):
        super().rename(request, parent, name, new_parent, new_name, flags)
        late = [("name", self._shown(new_parent, new_name)), ("folder", self._shown(parent))]
        self._until.update(dict.fromkeys(late, time.monotonic() + self.SECONDS))

    def lookup(self, request, parent, name):
        refuse(errno.ENOENT, self._lags("name", self._shown(parent, name)))
        return super().lookup(request, parent, name)

    def rmdir(self, request, parent, name):
        refuse(errno.EBUSY, self._lags("folder", self._shown(parent, name)))
        super().rmdir(request, parent, name)


class NegativeCache(Passthrough):
    """NFS: a missing name stays missing for a minute, unless this mount lists or changes its folder."""

    SECONDS = 60

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._missing_until = defaultdict(dict)

    def lookup(self, request, parent, name):
        missing = self._missing_until[parent]
        refuse(errno.ENOENT, missing.get(name, 0) > time.monotonic())
        try:
            return super().lookup(request, parent, name)
        except FileNotFoundError:
            missing[name] = time.monotonic() + self.SECONDS
            raise

    def readdir(self, request, number, size, offset, info):
        self._missing_until.pop(number, None)
        return super().readdir(request, number, size, offset, info)

    def _changing(self, request, kind, *places):
        for place in places:
            self._missing_until.pop(place[0], None)
        return super()._changing(request, kind, *places)


class LustreAttribute(Passthrough):
    """Lustre: every file lists an attribute of the filesystem's own, which cannot be set."""

    NAME = b"lustre.lov"

    def _attribute_names(self, number):
        return [self.NAME, *super()._attribute_names(number)]

    def getxattr(self, request, number, name, size):
        if name == self.NAME:
            return self._reply_sized(request, b"layout", size)
        return super().getxattr(request, number, name, size)

    def setxattr(self, request, number, name, address, size, flags):
        refuse(errno.EACCES, name == self.NAME)
        super().setxattr(request, number, name, address, size, flags)


class ReadOnlyAttribute(Passthrough):
    """Windows' own rule, which shows through WSL's DrvFs: a file with no write bit is not replaced or deleted."""

    def _refuse_if_read_only(self, parent, name):
        with suppress(FileNotFoundError):
            refuse(errno.EACCES, not os.lstat(self._path(parent, name)).st_mode & 0o222)

    def unlink(self, request, parent, name):
        self._refuse_if_read_only(parent, name)
        super().unlink(request, parent, name)

    def rename(self, request, parent, name, new_parent, new_name, flags):
        self._refuse_if_read_only(new_parent, new_name)
        super().rename(request, parent, name, new_parent, new_name, flags)

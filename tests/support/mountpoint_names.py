"""The names, folders and attributes of the model in mountpoint.py."""

from __future__ import annotations

import itertools
import os
import stat
import threading
import time
from dataclasses import dataclass, field
from errno import EACCES, EEXIST, EINVAL, ENODATA, ENOENT, ENOSYS, ENOTEMPTY, EPERM, ESTALE

from support import lowlevel
from support.bucket import Bucket, etag_of
from support.passthrough import CAPABILITY, Passthrough, refuse
from support.remote_locks import RemoteLocks

RENAME_NOREPLACE = 1


@dataclass(eq=False)
class Inode:
    number: int
    key: str
    is_folder: bool
    status: os.stat_result  # of its object, or of the backing folder until it has one
    is_local: bool = False  # a folder that the bucket lacks, or a file whose upload has not ended
    etag: tuple | None = None
    writer: object = None
    readers: set = field(default_factory=set)
    shown: dict = field(default_factory=dict)  # fields of stat that are kept in memory
    is_stale: bool = False
    lookups: int = 0


class MountpointNames(Passthrough):
    """Of the profile, `unlink`, `overwrite`, `reopen` and `rename` stand for its flags and its kind of bucket."""

    def __init__(self, profile, backing, monitor):
        super().__init__(profile, backing, monitor)
        self.bucket = Bucket(backing)
        self.nodes = {lowlevel.ROOT: Inode(lowlevel.ROOT, "", True, os.stat(backing))}
        self.locks = RemoteLocks(profile, self.nodes)
        self._by_key = {"": self.nodes[lowlevel.ROOT]}
        self._local = set()
        self._numbers = itertools.count(lowlevel.ROOT + 1)
        self._lock = threading.RLock()
        self._rename_refusal = None

    # Inodes

    def _shown(self, number, name=None):
        key = self.nodes[number].key
        return key if name is None else os.path.join(key, os.fsdecode(name))

    def _local_below(self, key):
        prefix = key and key + "/"
        return [inode for inode in self._local if inode.key.startswith(prefix)]

    def _set_local(self, inode, is_local):
        inode.is_local = is_local
        (self._local.add if is_local else self._local.discard)(inode)

    def _add_inode(self, key, is_folder, status):
        inode = Inode(next(self._numbers), key, is_folder, status, etag=etag_of(status))
        self.nodes[inode.number] = self._by_key[key] = inode
        return inode

    def _find(self, key):
        """Its inode, which is a new one if another host has replaced the object."""
        inode = self._by_key.get(key)
        if inode and inode.is_local and not inode.is_folder:
            return inode
        status = self.bucket.head(key)
        if not status:
            if not (inode and inode.is_local) and not self._local_below(key):
                return None
            return inode or self._add_inode(key, True, self.bucket.head(""))
        is_folder = stat.S_ISDIR(status.st_mode)
        if not inode or inode.is_folder != is_folder or not (is_folder or inode.etag == etag_of(status)):
            if inode:
                inode.is_stale = True
            inode = self._add_inode(key, is_folder, status)
        inode.status = status
        self._set_local(inode, False)
        return inode

    def _existing(self, parent, name):
        inode = self._find(self._shown(parent, name))
        refuse(ENOENT, not inode)
        return inode

    def _current(self, number):
        inode = self.nodes[number]
        if self._by_key.get(inode.key) is inode:
            self._find(inode.key)
        refuse(ESTALE, inode.is_stale)
        return inode

    def _make(self, request, parent, name, is_folder):
        key, caller = self._shown(parent, name), lowlevel.caller(request)[0]
        with self._changing(request, "mkdir" if is_folder else "create", (parent, name)), self._lock:
            refuse(EEXIST, self._find(key))
            inode = self._add_inode(key, is_folder, self.bucket.head(""))
            inode.etag = None
            self._set_local(inode, True)
            mode = stat.S_IFDIR | 0o755 if is_folder else stat.S_IFREG | 0o644
            now = divmod(time.time_ns(), 10**9)
            inode.shown = {"st_mode": mode, "st_uid": caller.uid, "st_gid": caller.gid, "st_mtimespec": now}
            return inode

    def _attributes(self, inode, status):
        lowlevel.fill_stat(status, inode.status)
        status.st_ino, status.st_nlink = inode.number, 2 if inode.is_folder else 1
        if inode.is_local and not inode.is_folder:
            status.st_size = inode.writer.size if inode.writer else 0
        for name, value in inode.shown.items():
            setattr(status, name, value)
        return status

    def _entry_of(self, inode):
        inode.lookups += 1
        entry = lowlevel.Entry(
            inode.number, attr_timeout=self.profile.attr_timeout, entry_timeout=self.profile.entry_timeout
        )
        self._attributes(inode, entry.attr)
        return entry

    # Names

    def lookup(self, request, parent, name):
        with self._lock:
            return lowlevel.reply_entry(request, self._entry_of(self._existing(parent, name)))

    def forget(self, request, number, lookups):
        with self._lock:
            inode = self.nodes[number]
            inode.lookups -= lookups
            if not inode.lookups and not inode.is_local and inode.key:
                del self.nodes[number]
                if self._by_key.get(inode.key) is inode:
                    del self._by_key[inode.key]
        return lowlevel.reply_none(request)

    def mknod(self, request, parent, name, mode, device):
        refuse(EINVAL, not stat.S_ISREG(mode))
        return lowlevel.reply_entry(request, self._entry_of(self._make(request, parent, name, is_folder=False)))

    def mkdir(self, request, parent, name, mode):
        return lowlevel.reply_entry(request, self._entry_of(self._make(request, parent, name, is_folder=True)))

    def unlink(self, request, parent, name):
        refuse(self.profile.unlink)
        with self._lock:
            inode = self._existing(parent, name)
            refuse(EPERM, inode.is_local)
        with self._changing(request, "unlink", (parent, name)), self._lock:
            self.bucket.delete(inode.key)
            self._by_key.pop(inode.key, None)

    def rmdir(self, request, parent, name):
        with self._lock:
            inode = self._existing(parent, name)
            refuse(EPERM, not inode.is_local)
            refuse(ENOTEMPTY, self._local_below(inode.key))
        with self._changing(request, "rmdir", (parent, name)), self._lock:
            self._set_local(inode, False)
            self._by_key.pop(inode.key, None)

    def rename(self, request, parent, name, new_parent, new_name, flags):
        refuse(EINVAL, flags & ~RENAME_NOREPLACE)
        refuse(self._rename_refusal)
        with self._lock:
            inode, new_key = self._existing(parent, name), self._shown(new_parent, new_name)
            refuse(EPERM, inode.is_folder or inode.is_local)
            if old := self._find(new_key):
                refuse(EEXIST, self.profile.overwrite or flags)
                refuse(EPERM, old.is_local)
        self._rename_refusal = self.profile.rename if self.profile.rename == ENOSYS else None
        refuse(self.profile.rename)
        with self._changing(request, "rename", (parent, name), (new_parent, new_name)), self._lock:
            self.bucket.rename(inode.key, new_key)
            del self._by_key[inode.key]
            inode.key, self._by_key[new_key] = new_key, inode
            self._note_stored(inode)

    def _note_stored(self, inode):
        """The folders above it are the bucket's now."""
        key = inode.key
        while key := os.path.dirname(key):
            if key in self._by_key:
                self._set_local(self._by_key[key], False)

    # Folders and metadata

    def opendir(self, request, number, info):
        info[0].fh = os.open(self.backing, os.O_RDONLY)
        self.handles[info[0].fh] = self.nodes[number]
        return lowlevel.reply_open(request, info)

    def _list(self, fd):
        key = self.handles[fd].key
        with self._lock:
            kinds = {".": stat.S_IFDIR, "..": stat.S_IFDIR, **self.bucket.kinds_in(key)}
            for inode in self._local_below(key):
                name, deeper, _ = inode.key[len(key) :].lstrip("/").partition("/")
                kinds[name] = stat.S_IFDIR if deeper or inode.is_folder else stat.S_IFREG
            numbers = {name: getattr(self._by_key.get(os.path.join(key, name)), "number", 0) for name in kinds}
        return [
            (os.fsencode(name), lowlevel.Stat(st_ino=numbers[name] or next(self._numbers), st_mode=kind))
            for name, kind in kinds.items()
        ]

    def getattr(self, request, number, info):
        with self._lock:
            status = self._attributes(self._current(number), lowlevel.Stat())
        return lowlevel.reply_attr(request, status, self.profile.attr_timeout)

    def setattr(self, request, number, wanted, fields, info):
        with self._lock:
            inode = self._current(number)
            refuse(EPERM, not inode.is_local)
            for bit, name in ((lowlevel.SET_ATIME, "st_atimespec"), (lowlevel.SET_MTIME, "st_mtimespec")):
                if fields & bit:
                    moment = getattr(wanted[0], name)
                    inode.shown[name] = moment.tv_sec, moment.tv_nsec
                    if inode.writer:
                        inode.writer.has_times = True
        return self.getattr(request, number, info)

    def access(self, request, number, mask):
        inode = self.nodes[number]
        refuse(EACCES, mask & os.X_OK and not inode.is_folder)

    def getxattr(self, request, number, name, size):
        refuse(ENODATA if name == CAPABILITY else self.profile.xattr)

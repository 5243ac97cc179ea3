"""libfuse's low-level API, on mfusepy's structure layouts.

mfusepy itself binds only the API that works by path. That one cannot fstat an unlinked file without
turning unlink and replace into extra renames, and never tells a lock waiter that it was interrupted.
"""

import ctypes
import errno
import os
import threading
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_void_p
from ctypes import c_uint64 as c_node
from ctypes.util import find_library

# mfusepy prefers libfuse 2 where both are installed, and picks its layouts at import.
os.environ["FUSE_LIBRARY_PATH"] = find_library("fuse3")
import mfusepy

lib = ctypes.CDLL(os.environ["FUSE_LIBRARY_PATH"])

Stat = mfusepy.c_stat
Statvfs = mfusepy.c_statvfs
INFO = POINTER(mfusepy.fuse_file_info)
LOCK = POINTER(mfusepy.c_flock_t)

ROOT = 1
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME = (1 << bit for bit in range(6))
SET_ATIME_NOW, SET_MTIME_NOW = 1 << 7, 1 << 8


class Entry(ctypes.Structure):
    _fields_ = [
        ("node", c_node),
        ("generation", c_node),
        ("attr", Stat),
        ("attr_timeout", c_double),
        ("entry_timeout", c_double),
    ]


class Caller(ctypes.Structure):
    _fields_ = [("uid", c_uint), ("gid", c_uint), ("thread", c_int)]


class Arguments(ctypes.Structure):
    _fields_ = [("argc", c_int), ("argv", POINTER(c_char_p)), ("allocated", c_int)]


# struct fuse_lowlevel_ops, in order: each handler's arguments after the request.
HANDLERS = {
    "init": [POINTER(mfusepy.fuse_conn_info)],
    "destroy": [],
    "lookup": [c_node, c_char_p],
    "forget": [c_node, c_node],
    "getattr": [c_node, INFO],
    "setattr": [c_node, POINTER(Stat), c_int, INFO],
    "readlink": [c_node],
    "mknod": [c_node, c_char_p, c_uint, c_node],
    "mkdir": [c_node, c_char_p, c_uint],
    "unlink": [c_node, c_char_p],
    "rmdir": [c_node, c_char_p],
    "symlink": [c_char_p, c_node, c_char_p],
    "rename": [c_node, c_char_p, c_node, c_char_p, c_uint],
    "link": [c_node, c_node, c_char_p],
    "open": [c_node, INFO],
    "read": [c_node, c_size_t, c_int64, INFO],
    "write": [c_node, c_void_p, c_size_t, c_int64, INFO],
    "flush": [c_node, INFO],
    "release": [c_node, INFO],
    "fsync": [c_node, c_int, INFO],
    "opendir": [c_node, INFO],
    "readdir": [c_node, c_size_t, c_int64, INFO],
    "releasedir": [c_node, INFO],
    "fsyncdir": [c_node, c_int, INFO],
    "statfs": [c_node],
    "setxattr": [c_node, c_char_p, c_void_p, c_size_t, c_int],
    "getxattr": [c_node, c_char_p, c_size_t],
    "listxattr": [c_node, c_size_t],
    "removexattr": [c_node, c_char_p],
    "access": [c_node, c_int],
    "create": [c_node, c_char_p, c_uint, INFO],
    "getlk": [c_node, INFO, LOCK],
    "setlk": [c_node, INFO, LOCK, c_int],
    "bmap": [],
    "ioctl": [],
    "poll": [],
    "write_buf": [],
    "retrieve_reply": [],
    "forget_multi": [],
    "flock": [c_node, INFO, c_int],
}


def declare(name, *arguments, returns=c_int):
    function = getattr(lib, f"fuse_{name}")
    function.argtypes, function.restype = [c_void_p, *arguments], returns
    return function


reply_attr = declare("reply_attr", POINTER(Stat), c_double)
reply_buf = declare("reply_buf", c_char_p, c_size_t)
reply_create = declare("reply_create", POINTER(Entry), INFO)
reply_entry = declare("reply_entry", POINTER(Entry))
reply_err = declare("reply_err", c_int)
reply_lock = declare("reply_lock", LOCK)
reply_none = declare("reply_none")
reply_open = declare("reply_open", INFO)
reply_readlink = declare("reply_readlink", c_char_p)
reply_statfs = declare("reply_statfs", POINTER(Statvfs))
reply_write = declare("reply_write", c_size_t)
reply_xattr = declare("reply_xattr", c_size_t)
add_direntry = declare("add_direntry", c_void_p, c_size_t, c_char_p, POINTER(Stat), c_int64)
caller = declare("req_ctx", returns=POINTER(Caller))
interrupted = declare("req_interrupted")

session_new = declare("session_new", c_void_p, c_size_t, c_void_p, returns=c_void_p)
session_mount = declare("session_mount", c_char_p)
session_unmount = declare("session_unmount")
session_receive = declare("session_receive_buf", c_void_p)
session_process = declare("session_process_buf", c_void_p)


def fill_stat(target, source):
    target.st_ino, target.st_mode, target.st_nlink = source.st_ino, source.st_mode, source.st_nlink
    target.st_uid, target.st_gid, target.st_rdev = source.st_uid, source.st_gid, source.st_rdev
    target.st_size, target.st_blocks, target.st_blksize = source.st_size, source.st_blocks, source.st_blksize
    target.st_atimespec = divmod(source.st_atime_ns, 10**9)
    target.st_mtimespec = divmod(source.st_mtime_ns, 10**9)
    target.st_ctimespec = divmod(source.st_ctime_ns, 10**9)
    return target


class Session:
    """One mount. A handler replies and returns the result of that, returns None for success, or raises."""

    def __init__(self, handlers, on_request, point, options):
        self._on_request = on_request
        self._idle = 0
        self._lock = threading.Lock()
        self._callbacks = [self._callback(name, handlers.get(name)) for name in HANDLERS]
        # libfuse takes a table shorter than its own, and treats the rest as absent.
        table = (c_void_p * len(HANDLERS))(*(ctypes.cast(each, c_void_p) for each in self._callbacks))
        arguments = Arguments(3, (c_char_p * 4)(b"testfs", b"-o", os.fsencode(",".join(options)), None))
        self._session = session_new(ctypes.byref(arguments), table, ctypes.sizeof(table), None)
        if not self._session or session_mount(self._session, os.fsencode(point)):
            raise OSError(f"libfuse could not mount {point}")
        self._add_worker()

    def unmount(self):
        session_unmount(self._session)

    def _callback(self, name, handler):
        def call(request, *arguments):
            try:
                self._on_request(name, arguments)
                if handler(request, *arguments) is None:
                    reply_err(request, 0)
            except OSError as error:
                reply_err(request, error.errno)
            except Exception:
                traceback.print_exc()
                reply_err(request, errno.EIO)

        if handler is None:
            return None
        return CFUNCTYPE(None, c_void_p, *HANDLERS[name])(handler if name == "init" else call)

    def _add_worker(self):
        self._idle += 1
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self):
        # libfuse's own loop stops at ten threads, which ten lock waiters would use up, and its
        # threads pay for a new Python thread state on every call.
        buffer = ctypes.create_string_buffer(128)  # room for struct fuse_buf, which has grown over time
        while True:
            size = session_receive(self._session, buffer)
            if size == -errno.EINTR:
                continue
            if size <= 0:
                return
            with self._lock:
                self._idle -= 1
                if not self._idle:
                    self._add_worker()
            session_process(self._session, buffer)
            with self._lock:
                self._idle += 1

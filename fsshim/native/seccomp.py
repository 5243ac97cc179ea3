"""The kernel's side: which system calls are trapped, the filter that traps them, and a child under that filter."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from typing import Any, Callable, NoReturn

from ..base import system
from ..base.errors import ignoring

# Each name with its number on x86-64 and on aarch64, which lacks the older forms.
_NUMBERS = """
open:2: creat:85: openat:257:56 openat2:437:437 close:3:57 stat:4: lstat:6: newfstatat:262:79 statx:332:291
getdents64:217:61 rename:82: renameat:264:38 renameat2:316:276 unlink:87: unlinkat:263:35 rmdir:84: link:86:
linkat:265:37 symlink:88: symlinkat:266:36 truncate:76:45 ftruncate:77:46 fallocate:285:47 chmod:90: fchmod:91:52
fchmodat:268:53 fchmodat2:452:452 chown:92: lchown:94: fchown:93:55 fchownat:260:54 utime:132: utimes:235:
futimesat:261: utimensat:280:88 setxattr:188:5 lsetxattr:189:6 fsetxattr:190:7 removexattr:197:14
lremovexattr:198:15 fremovexattr:199:16 fsync:74:82 fdatasync:75:83 msync:26:227 sync:162:81 syncfs:306:267
flock:73:32 fcntl:72:25 mmap:9:222 execve:59:221 seccomp:317:277 kcmp:312:272 pidfd_open:434:434 pidfd_getfd:438:438
fgetxattr:193:10 flistxattr:196:13 futex:202:98
"""
# machine -> its column above, and the AUDIT_ARCH value by which the kernel names it
MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}
_COLUMN, _ARCHITECTURE = MACHINES.get(system.uname().machine, (1, 0))
NUMBER = {row[0]: int(row[_COLUMN]) for row in (word.split(":") for word in _NUMBERS.split()) if row[_COLUMN]}
_NOT_TRAPPED = ("seccomp", "kcmp", "pidfd_open", "pidfd_getfd", "futex")

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW = _LOCK_COMMANDS = 5, 6, 7, 36, 37, 38
NOT_A_FILE = os.O_DIRECTORY | getattr(os, "O_PATH", 0)
_MAP_SHARED, _MAP_ANONYMOUS, _MS_SYNC = 1, 0x20, 4
# Copies get these numbers, so that their close is seen and no other is. They are below select's limit.
WATCHED_DESCRIPTORS = range(768, 1024)

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _AND, _RETURN = 0x20, 0x15, 0x45, 0x54, 0x06
_ALLOW, _NOTIFY = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
# A listener, and no slowing of the job by the mitigations that older kernels tie to any filter.
_FILTER_FLAGS = 8 | 4
# From Linux 5.19: only a fatal signal interrupts a call that is being served.
WAIT_KILLABLE = 32

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long


def checked(result: int) -> int:
    if result == -1:
        raise failure(ctypes.get_errno())
    return result


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def syscall(name: str, *arguments: Any) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in (NUMBER[name], *arguments)]
    return checked(libc.syscall(*words))


def prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def duplicate(process: int, descriptor: int) -> int:
    """Our own descriptor for another process's open file description."""
    handle = syscall("pidfd_open", process, 0)
    try:
        return syscall("pidfd_getfd", handle, descriptor, 0)
    finally:
        system.close(handle)


def is_duplicate(ours: int, process: int, theirs: int) -> bool:
    try:
        return syscall("kcmp", system.getpid(), process, 0, ours, theirs) == 0
    except OSError as error:
        if error.errno not in (errno.EBADF, errno.ESRCH, errno.EPERM):
            raise
        return False


def signals_interrupt_serving() -> bool:
    """The kernel checks the flags before it finds that there is no filter."""
    with ignoring(errno.EINVAL, errno.EFAULT):
        syscall("seccomp", _SET_MODE_FILTER, _FILTER_FLAGS | WAIT_KILLABLE, 0)
    return ctypes.get_errno() == errno.EINVAL


def start_child(body: Callable[[], NoReturn]) -> tuple[int, int]:
    """Fork a child that runs `body` under the filter. Return its id and the listener for its trapped calls.

    `body` must make a trapped call, or wait, before it ends: that gives us the time to fetch the listener.
    """
    reading, writing = system.pipe()
    child = system.fork()
    if not child:
        try:
            system.write(writing, b"%d" % _install_filter())
            body()
        except OSError as error:
            system.write(writing, b"%d" % -(error.errno or errno.EINVAL))
        finally:
            system._exit(1)
    system.close(writing)
    try:
        answer = int(system.read(reading, 16) or -errno.EPERM)  # a container's own filter may kill for it
        if answer < 0:
            raise failure(-answer)
        return child, duplicate(child, answer)
    except BaseException:
        system.kill(child, 9)
        system.waitpid(child, 0)
        raise
    finally:
        system.close(reading)


def _install_filter() -> int:
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in _program())
    memory = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // 8, ctypes.addressof(memory))
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    flags = _FILTER_FLAGS if signals_interrupt_serving() else _FILTER_FLAGS | WAIT_KILLABLE
    return syscall("seccomp", _SET_MODE_FILTER, flags, header)


def _program() -> list[tuple[int, int, int, int]]:
    """Classic BPF: (operation, jump if true, jump if false, operand)."""

    def argument(index: int) -> tuple[int, int, int, int]:
        return _LOAD, 0, 0, 16 + 8 * index

    def unless(index: int, bits: int) -> list[tuple[int, int, int, int]]:
        return [argument(index), (_IF_ANY_BIT, 0, 1, bits), _ALLOW]

    def only_with(index: int, bits: int) -> list[tuple[int, int, int, int]]:
        return [argument(index), (_IF_ANY_BIT, 1, 0, bits), _ALLOW]

    def one_of(*values: int) -> list[tuple[int, int, int, int]]:
        return [*((_IF_EQUAL, len(values) - place, 0, value) for place, value in enumerate(values)), _ALLOW]

    conditions = {
        "open": unless(1, NOT_A_FILE),
        "openat": unless(2, NOT_A_FILE),
        "newfstatat": unless(3, AT_EMPTY_PATH),  # which is how glibc spells fstat
        "statx": unless(2, AT_EMPTY_PATH),
        "close": [argument(0), (_AND, 0, 0, 2**32 - len(WATCHED_DESCRIPTORS)), *one_of(WATCHED_DESCRIPTORS[0])],
        "fcntl": [argument(1), *one_of(*_LOCK_COMMANDS)],
        "mmap": unless(3, _MAP_ANONYMOUS) + only_with(3, _MAP_SHARED),
        "msync": only_with(2, _MS_SYNC),
    }
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), _ALLOW, (_LOAD, 0, 0, 0)]
    for name, number in NUMBER.items():
        if name not in _NOT_TRAPPED:
            block = [*conditions.get(name, ()), _NOTIFY]
            program += [(_IF_EQUAL, 0, len(block), number), *block]
    return [*program, _ALLOW]

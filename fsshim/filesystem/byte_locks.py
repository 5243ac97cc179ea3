"""The kernel's locks on bytes that belong to an open file description, and not to a process."""

from __future__ import annotations

import errno
import fcntl
import os
import sys
from _struct import Struct
from functools import lru_cache

from ..base import system

if sys.platform == "darwin":
    TEST, SET, _SET_WAITING = 92, 90, 91
    _FLOCK, _FIELDS = Struct("qqihh"), ("start", "length", "pid", "kind", "whence")
else:
    TEST, SET, _SET_WAITING = 36, 37, 38  # F_OFD_*, which Python 3.8 does not name
    _FLOCK, _FIELDS = Struct("hhqqi4x"), ("kind", "whence", "start", "length", "pid")


def lock_byte(descriptor: int, position: int, shared: bool, wait: bool = False) -> bool:
    request = pack_request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, position, 1)
    while True:
        try:
            system.fcntl(descriptor, _SET_WAITING if wait else SET, request)
            return True
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            if error.errno != errno.EINTR:
                raise


def unlock_byte(descriptor: int, position: int) -> None:
    system.fcntl(descriptor, SET, pack_request(fcntl.F_UNLCK, position, 1))


def unlock_all(descriptor: int) -> None:
    system.fcntl(descriptor, SET, pack_request(fcntl.F_UNLCK, 0, 0))


def is_locked(path: str, start: int, length: int) -> bool:
    return obstacle_in(path, start, length) is not None


def is_locked_by_other(descriptor: int, start: int, length: int) -> bool:
    return obstacle(descriptor, start, length)["kind"] != fcntl.F_UNLCK


def read_request(argument: bytes) -> dict[str, int]:
    """C's struct flock. Callers often leave out the last fields, which are then taken for zero."""
    return dict(zip(_FIELDS, _FLOCK.unpack_from(argument.ljust(_FLOCK.size, b"\0"))))


@lru_cache(maxsize=256)
def pack_request(kind: int, start: int, length: int) -> bytes:
    fields = {"kind": kind, "start": start, "length": length}
    return _FLOCK.pack(*[fields.get(field, 0) for field in _FIELDS])


def obstacle(descriptor: int, start: int, length: int) -> dict[str, int]:
    return read_request(system.fcntl(descriptor, TEST, pack_request(fcntl.F_WRLCK, start, length)))


def obstacle_in(path: str, start: int, length: int) -> dict[str, int] | None:
    try:
        descriptor = system.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        found = obstacle(descriptor, start, length)
    finally:
        system.close(descriptor)
    return None if found["kind"] == fcntl.F_UNLCK else found

"""The arguments of flock and fcntl, and whether the kernel can be left to serve them."""

from __future__ import annotations

import collections
import errno
import fcntl
import os
import struct

from ... import locks
from ...base import system
from ...filesystem import byte_locks, probe
from ...locks import FCNTL, FLOCK
from .. import holding, seccomp, subjects
from ..caller import Call, as_int
from . import held
from .holders import END, KINDS, Span

Request = collections.namedtuple("Request", "kind whence start length pid")


def flock(call: Call, number: int, operation: int, *_: int) -> int | None:
    kind = KINDS.get(as_int(operation) & ~fcntl.LOCK_NB)
    if kind is None or not _is_lock_ours(call, number, FLOCK, False, kind):
        return None
    return _set_lock(call, number, FLOCK, False, Span(0, END, kind), wait=not operation & fcntl.LOCK_NB)


def lock_range(call: Call, number: int, command: int, address: int, *_: int) -> int | None:
    command = as_int(command)
    by_process = command in (seccomp.F_GETLK, seccomp.F_SETLK, seccomp.F_SETLKW)
    request = Request(**byte_locks.read_request(call.read(address, 32)))
    if not _is_lock_ours(call, number, FCNTL, by_process, request.kind):
        return None
    span = _span_of(call, number, request, by_process)
    if command not in (seccomp.F_GETLK, seccomp.F_OFD_GETLK):
        if not _is_opened_for(call, number, span.kind):
            raise seccomp.failure(errno.EBADF)
        return _set_lock(call, number, FCNTL, by_process, span, command in (seccomp.F_SETLKW, seccomp.F_OFD_SETLKW))
    with held.using(call, number, FCNTL, by_process) as (file, holder):
        found = file.test(holder, span)
    answer = (fcntl.F_UNLCK, request.whence, request.start, request.length, request.pid)
    if found:
        process, (start, end, kind) = found
        answer = (kind, os.SEEK_SET, start, 0 if end == END else end - start, process)
    call.write(address, struct.pack("hhqqi", *answer))
    return 0


def _span_of(call: Call, number: int, request: Request, by_process: bool) -> Span:
    origins = (
        (0, int(call.about(number)["pos"][0]), system.stat(call.link_to(number)).st_size) if request.whence else (0,)
    )
    if request.kind not in KINDS.values() or not 0 <= request.whence <= 2 or (request.pid and not by_process):
        raise seccomp.failure(errno.EINVAL)
    start = origins[request.whence] + request.start
    start, end = sorted((start, start + request.length)) if request.length else (start, END)
    if start < 0 or end > END:
        raise seccomp.failure(errno.EINVAL if start < 0 else errno.EOVERFLOW)
    return Span(start, end, request.kind)


def _is_lock_ours(call: Call, number: int, family: str, by_process: bool, kind: int) -> bool:
    target, copy = subjects.descriptor(call, number, for_locks=True)
    if call.flags_of(number) & os.O_PATH:
        return False
    if copy or holding.may_move(call, number, by_process) or held.is_holding(call, number, family, by_process):
        return True
    plan = locks.plan(str(target), family)
    # NFS wants a writer for an exclusive flock, and a reader for a shared one.
    is_misfit = (
        family == FLOCK and not _is_opened_for(call, number, kind) and probe.missing(str(target), "flock-any-mode")
    )
    return plan.own or not plan.kernel or bool(is_misfit)


def _set_lock(call: Call, number: int, family: str, by_process: bool, span: Span, wait: bool) -> int:
    with held.using(call, number, family, by_process) as (file, holder):
        if span.kind == fcntl.F_UNLCK:
            file.unlock(holder, span, call)
        else:
            file.lock(call, number, holder, span, wait)
    return 0


def _is_opened_for(call: Call, number: int, kind: int) -> bool:
    refused = {fcntl.F_RDLCK: os.O_WRONLY, fcntl.F_WRLCK: os.O_RDONLY}.get(kind)
    return call.flags_of(number) & os.O_ACCMODE != refused

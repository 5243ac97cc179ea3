"""Unix sockets, which multiprocessing makes in TMPDIR for its managers, its fork server and a DataLoader's tensors."""

from __future__ import annotations

import errno
import os

from ..base.errors import is_failed_call
from ..filesystem.mounts import locate
from . import calls, load_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..base.patcher import Function, Patcher

_AF_UNIX = 1
# The address of a stand-in -> the one that the job gave.
_given: dict[str, str] = {}


def apply(socket: Any, patcher: Patcher) -> None:
    makers = {"bind": _bind, "connect": _connect, "connect_ex": _connect_ex, "sendto": _send_to, "getsockname": _name}
    for name, make in makers.items():
        original = getattr(socket.socket, name)
        method = make(original)
        method.__name__, method.__qualname__, method.__doc__ = name, f"socket.{name}", original.__doc__
        setattr(socket.socket, name, original)  # it is inherited from a C class, which cannot be changed
        patcher.set(socket.socket, name, method)


def _bind(original: Function) -> Function:
    def bind(self: Any, address: Any, /) -> None:
        try:
            original(self, address)
        except OSError as error:
            target = _on_mount(self, address) if is_failed_call(error) else None
            bound = target and calls.endpoints.bind(target, error, lambda local: original(self, local))
            if not bound:
                raise
            _given[bound] = os.fsdecode(address)

    return bind


def _connect(original: Function) -> Function:
    def connect(self: Any, address: Any, /) -> None:
        try:
            original(self, address)
        except ConnectionRefusedError:
            if not _connect_to_stand_in(self, address, lambda local: original(self, local)):
                raise

    return connect


def _connect_ex(original: Function) -> Function:
    def connect_ex(self: Any, address: Any, /) -> int:
        results = [original(self, address)]
        if results[0] == errno.ECONNREFUSED:
            _connect_to_stand_in(self, address, lambda local: results.append(original(self, local)))
        return results[-1]

    return connect_ex


def _send_to(original: Function) -> Function:
    def sendto(self: Any, /, *args: Any) -> Any:
        try:
            return original(self, *args)
        except ConnectionRefusedError:
            sent: list[int] = []
            if not _connect_to_stand_in(self, args[-1], lambda local: sent.append(original(self, *args[:-1], local))):
                raise
            return sent[0]

    return sendto


def _name(original: Function) -> Function:
    def getsockname(self: Any, /) -> Any:
        address = original(self)
        return _given.get(address, address)

    return getsockname


def _connect_to_stand_in(socket: Any, address: Any, native: Function) -> bool:
    target = _on_mount(socket, address)
    return bool(target and calls.endpoints.connect(target, native))


def _on_mount(socket: Any, address: Any) -> str | None:
    target = locate(address, follow=False) if socket.family == _AF_UNIX else None
    return target if target and load_calls() else None

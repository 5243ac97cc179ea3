"""flock and lockf, and through them portalocker, iopath, fvcore, detectron2 and filelock."""

from __future__ import annotations

from ..fallbacks import descriptor_of, is_staged
from ..filesystem.mounts import locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..patcher import Function, Patcher

_SHARED, _EXCLUSIVE, _NON_BLOCKING, _UNLOCK = 1, 2, 4, 8


def apply(module: Any, patcher: Patcher) -> None:
    patcher.replace(module, "flock", _flock)
    patcher.replace(module, "lockf", _lockf)


def _flock(original: Function) -> Function:
    def flock(fd: Any, operation: int, /) -> None:
        descriptor = _on_a_mount(fd, operation)
        if descriptor is None:
            return original(fd, operation)
        from ..fallbacks import holds

        holds.call("flock", descriptor, int(operation), original)

    return flock


def _lockf(original: Function) -> Function:
    def lockf(fd: Any, cmd: int, len: int = 0, start: int = 0, whence: int = 0, /) -> None:
        descriptor = _on_a_mount(fd, cmd)
        if descriptor is None:
            return original(fd, cmd, len, start, whence)
        from ..fallbacks import holds

        if holds.is_whole_file(descriptor, len, start, whence):
            return holds.call("fcntl", descriptor, int(cmd), original)
        holds.call_on_range(descriptor, cmd, lambda: original(descriptor, cmd, len, start, whence))

    return lockf


def _on_a_mount(file: Any, operation: int) -> int | None:
    """The descriptor, unless the native call will do or will raise."""
    if not isinstance(operation, int) or int(operation) & ~_NON_BLOCKING not in (_SHARED, _EXCLUSIVE, _UNLOCK):
        return None
    descriptor = descriptor_of(file)
    if type(descriptor) is int and (is_staged(descriptor) or locate(descriptor, for_locks=True)):
        return descriptor
    return None

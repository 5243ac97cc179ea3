"""TensorFlow's way of naming modules and files, and of reporting errors."""

from __future__ import annotations

import contextlib
import errno
import inspect
import os
import re
import sys
from typing import Any, Iterator

from ...base import system
from ...base.errors import is_failed_call
from ...filesystem import mounts

_URL = re.compile(r"[a-zA-Z][0-9a-zA-Z.]*://")
_ERRORS = {
    "InvalidArgumentError": (errno.EINVAL, errno.ENAMETOOLONG, errno.ESPIPE),
    "DeadlineExceededError": (errno.ETIMEDOUT,),
    "NotFoundError": (errno.ENOENT, errno.ENODEV, errno.ENXIO),
    "AlreadyExistsError": (errno.EEXIST,),
    "PermissionDeniedError": (errno.EPERM, errno.EACCES, errno.EROFS),
    "FailedPreconditionError": (errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR, errno.EBADF, errno.EBUSY, errno.ENOTCONN),
    "ResourceExhaustedError": (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EMLINK, errno.ENOMEM),
    "OutOfRangeError": (errno.EFBIG, errno.EOVERFLOW),
    "UnimplementedError": (errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV),
    "UnavailableError": (errno.EAGAIN, errno.EINTR, errno.ENOLCK, errno.ECONNREFUSED),
    "AbortedError": (errno.EDEADLK, errno.ESTALE),
}


def newest(*names: str) -> Any:
    """A module of tensorflow.python that has moved, under the first of its names that this release has."""
    for name in names:
        if f"tensorflow.python.{name}" in sys.modules:
            return sys.modules[f"tensorflow.python.{name}"]
    raise ImportError(f"there is no tensorflow.python.{names[-1]}")


def parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def plain_path(name: Any) -> str | None:
    """The path that TensorFlow would give the kernel. None for a URL, or for an argument that it will reject."""
    try:
        path = os.fsdecode(name)
    except TypeError:
        return None
    if _URL.match(path):
        return "/" + path[len("file://") :].partition("/")[2] if path.startswith("file://") else None
    return path and os.path.normpath(path) or None


def locate(name: Any, follow: bool = True) -> str | None:
    """As mounts.locate, for one of TensorFlow's names."""
    path = plain_path(name)
    return path and mounts.locate(path, follow=follow)


def locate_nearest(name: Any) -> str | None:
    """Where folders on the way are missing, the first of them stands for the name."""
    path = plain_path(name)
    while path and os.path.dirname(path) not in ("", path) and not system.access(os.path.dirname(path), os.F_OK):
        path = os.path.dirname(path)
    return path and mounts.locate(path, follow=False)


def error(number: int | None, message: str) -> Exception:
    from tensorflow.python.framework import errors_impl

    kind = next((kind for kind, numbers in _ERRORS.items() if number in numbers), "UnknownError")
    return getattr(errors_impl, kind)(None, None, message)


@contextlib.contextmanager
def errors_about(name: Any) -> Iterator[None]:
    """Turn an OSError into what TensorFlow raises for the same errno."""
    try:
        yield
    except OSError as cause:
        if not is_failed_call(cause):
            raise
        raise error(cause.errno, f"{os.fsdecode(name)}; {cause.strerror}") from cause

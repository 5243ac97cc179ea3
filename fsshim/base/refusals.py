"""Native libraries have their own exceptions, but quote the system's words for a refusal, or its number."""

from __future__ import annotations

import errno
import os

_NUMBERS = (
    *(errno.ENOSYS, errno.EOPNOTSUPP, 524, errno.ENOLCK, errno.EPERM, errno.EINVAL, errno.EBADF),
    *(errno.ESPIPE, errno.EROFS, errno.EIO, errno.ENODEV),
)
_SQLITE = ("disk i/o error", "readonly database")
_WORDS = (
    *(words.lower() for n in _NUMBERS for words in (os.strerror(n), f"os error {n})", f"errno = {n},")),
    *_SQLITE,
    "not supported",
)


def is_refusal(text: str) -> bool:
    return any(words in text.lower() for words in _WORDS)

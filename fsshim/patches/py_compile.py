"""py_compile and compileall, which write and rename through the C modules.

An import does the same, and is left alone: it gives up in silence, which costs less than a fallback would.
"""

from __future__ import annotations

import io
import os
import sys

from ..base.errors import attempt
from ..filesystem.mounts import locate_by_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..base.patcher import Patcher


def apply(py_compile: Any, patcher: Patcher) -> None:
    machinery = py_compile.importlib._bootstrap_external
    original = machinery._write_atomic

    def _write_atomic(path: Any, data: Any, mode: int = 0o666) -> None:
        if sys._getframe(1).f_globals is vars(machinery) or not locate_by_folder(path, follow=False, writing=True):
            return original(path, data, mode)
        temporary = f"{path}.{id(path)}"
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o666)
        try:
            with io.open(descriptor, "wb") as file:  # noqa: UP020 - the builtin is gone at shutdown
                file.write(data)
            os.replace(temporary, path)
        except BaseException:
            attempt(os.unlink, temporary)
            raise

    patcher.set(machinery, "_write_atomic", _write_atomic)

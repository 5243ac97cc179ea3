"""Starting another program, and leaving past atexit, as multiprocessing's children do."""

from __future__ import annotations

from ..fallbacks import lifecycle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..patcher import Function, Patcher


def apply(module: Any, patcher: Patcher) -> None:
    for name in ("system", "posix_spawn", "posix_spawnp", "fork_exec"):
        patcher.replace(module, name, _spawn)
    for name in ("execv", "execve"):
        patcher.replace(module, name, _exec)
    patcher.replace(module, "_exit", _exit)


def _spawn(original: Function) -> Function:
    def spawn(*args: Any, **options: Any) -> Any:
        lifecycle.before_child()
        return original(*args, **options)

    return spawn


def _exec(original: Function) -> Function:
    def execute(*args: Any, **options: Any) -> Any:
        lifecycle.before_exec()
        return original(*args, **options)

    return execute


def _exit(original: Function) -> Function:
    def exit_at_once(status: int) -> None:
        if not isinstance(status, int):
            original(status)
        succeeded = False
        try:
            succeeded = lifecycle.finish()
        finally:
            original(status if status or succeeded else lifecycle.EX_IOERR)

    return exit_at_once

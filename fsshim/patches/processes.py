"""Starting another program, and leaving past atexit, as multiprocessing's children do."""

from __future__ import annotations

from .. import runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..patcher import Function, Patcher


def apply(module: Any, patcher: Patcher) -> None:
    for name in ("system", "posix_spawn", "posix_spawnp", "fork_exec"):
        patcher.replace(module, name, _spawn)
    for name in ("execv", "execve"):
        patcher.replace(module, name, _exec)
    for name in ("fork", "forkpty"):
        patcher.replace(module, name, _fork)
    patcher.replace(module, "_exit", _exit)


def _spawn(original: Function) -> Function:
    def spawn(*args: Any, **options: Any) -> Any:
        runtime.starting_child()
        return original(*args, **options)

    return spawn


def _fork(original: Function) -> Function:
    def fork() -> Any:
        runtime.starting_child()
        return runtime.fork_alone(original)

    return fork


def _exec(original: Function) -> Function:
    def execute(*args: Any, **options: Any) -> Any:
        runtime.publish_deferred()
        return original(*args, **options)

    return execute


def _exit(original: Function) -> Function:
    def exit_at_once(status: int) -> None:
        if not isinstance(status, int):
            original(status)
        succeeded = False
        try:
            succeeded = runtime.finish(runtime.CLOSE)
        finally:
            original(status if status or succeeded else runtime.EX_IOERR)

    return exit_at_once

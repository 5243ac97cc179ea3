"""Catching the system's errors and no others.

A signal handler can raise at any point, and the TimeoutError that many raise is an OSError. It has no errno.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, TypeVar

    Result = TypeVar("Result")


class ignoring:
    """Suppresses the given errnos or, if none is given, any failed system call."""

    def __init__(self, *numbers: int) -> None:
        self._numbers = numbers

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        return is_failed_call(error, *self._numbers)


def is_failed_call(error: object, *numbers: int) -> bool:
    return isinstance(error, OSError) and (error.errno in numbers if numbers else type(error.errno) is int)


def to_the_end(work: Callable[[], Result]) -> Result:
    """For work that can be repeated and must not stay half done: an interruption is raised once it is complete."""
    try:
        return work()
    except BaseException as error:
        if not is_failed_call(error):
            work()
        raise


def repeating(error: OSError, call: Callable[[], None]) -> Callable[[], None]:
    """`call` has just failed. Code that starts over gets that error first, so that a real fault stays one."""
    failures = [error]

    def again() -> None:
        if failures:
            raise failures.pop()
        call()

    return again


def attempt(function: Callable[..., Result], *args: Any, **options: Any) -> Result | None:
    """The call's result, or None if the system refused it."""
    try:
        return function(*args, **options)
    except OSError as error:
        if type(error.errno) is not int:
            raise
        return None

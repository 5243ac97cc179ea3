"""Requests to the Redis server, through redis-py's connections and without its pool, which has locks of its own."""

from __future__ import annotations

import contextlib
import posix
import sys
from typing import Any

from .. import runtime, settings
from ..errors import attempt
from .choice import refusal

_TIMEOUT_SECONDS = 2.0
_TRIES = 5
# An exception from any other code was raised by one of the job's signal handlers.
_OWN_PACKAGES = ("fsshim", "redis", "socket", "ssl", "gevent", "encodings", "urllib", "logging")

# (URL, the node that the server sent us to) -> connections, each with the identity of its socket
_idle: dict[tuple[str, tuple[str, int] | None], list[tuple[Any, object]]] = {}


def send(url: str, path: str, *command: object) -> Any:
    try:
        redis = runtime.load("redis") or __import__("redis")
    except ImportError:
        raise refusal("FSSHIM_LOCKS names a Redis server, so install redis-py: pip install redis", path) from None
    handling = sys.exc_info()[1]
    try:
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("socket"):
            return _without_switching(lambda: _to_the_right_node(redis, url, command, handling, {}))
        return _to_the_right_node(redis, url, command, handling, _idle)
    except (redis.RedisError, OSError, TypeError, ValueError) as error:  # the last two: a bad option in the URL
        _raise_if_interrupted(error, handling)
        advice = "; a cluster has only database 0" if "cluster mode" in str(error) else ""
        reason = f"cannot use the Redis server in FSSHIM_LOCKS, {settings.without_password(url)}: {error}{advice}"
    raise refusal(reason, path)


def _to_the_right_node(redis: Any, url: str, command: tuple[object, ...], handling: object, idle: Any) -> Any:
    node, steps = None, [command]
    for tries in range(1, _TRIES + 1):
        try:
            return _ask(redis, url, node, steps, idle.setdefault((url, node), []))
        except (redis.ResponseError, redis.ConnectionError) as error:
            _raise_if_interrupted(error, handling)
            kind, words = type(error).__name__, str(error).split()
            is_replica = kind == "ReadOnlyError" or "READONLY" in str(error)
            if tries == _TRIES:
                raise
            if kind in ("MovedError", "AskError") or words[:1] in (["MOVED"], ["ASK"]):
                name, _, port = words[-1].rpartition(":")
                node, steps = (name, int(port)), [("ASKING",), command]
            elif is_replica and tries > 1:  # the name in the URL does not follow a failover
                role = _ask(redis, url, node, [("ROLE",)], [])
                node = (role[1].decode(), role[2]) if role[0] == b"slave" else node
            elif (is_replica or kind == "ConnectionError") and tries < 3:
                _hang_up()
            else:
                raise


def _ask(redis: Any, url: str, node: Any, commands: list[Any], idle: list[tuple[Any, object]]) -> Any:
    """The last command's answer. A connection that fails, or is interrupted, is not used again."""
    connection = _take(idle)
    if not connection:
        pool = redis.ConnectionPool.from_url(
            url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
        )
        address = {"host": node[0] or pool.connection_kwargs["host"], "port": node[1]} if node else {}
        connection = pool.connection_class(**{**pool.connection_kwargs, **address, "decode_responses": False})
    for command in commands:
        connection.send_command(*command)
        answer = connection.read_response()
    idle.append((connection, _socket_of(connection)))
    return answer


def _take(idle: list[tuple[Any, object]]) -> Any:
    with contextlib.suppress(IndexError):
        connection, socket = idle.pop()
        if _socket_of(connection) == socket:
            return connection
        connection._sock.detach()  # the job has closed it, and the number may be a file of its own
    return None


def _socket_of(connection: Any) -> object:
    found = attempt(posix.fstat, connection._sock.fileno())
    return found and found[1:3]


def _raise_if_interrupted(error: BaseException | None, handling: object) -> None:
    """redis-py takes any OSError for the socket's, also the TimeoutError of a signal handler."""
    while error is not None and error is not handling:
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        if trace and trace.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in _OWN_PACKAGES:
            raise error from None
        error = error.__context__


def _without_switching(request: Any) -> Any:
    """On a thread of its own, or gevent would run a greenlet that then blocks on a lock that this one holds."""
    done = runtime.new_lock()
    outcome: list[tuple[Any, BaseException | None]] = []

    def run() -> None:
        try:
            outcome.append((request(), None))
        except BaseException as error:
            outcome.append((None, error))
        done.release()
        sys.modules["gevent"].get_hub().destroy(destroy_loop=True)

    done.acquire()
    try:
        runtime.start_thread(run, ())
    except RuntimeError:  # the interpreter is shutting down
        return request()
    done.acquire()
    answer, error = outcome[0]
    if error:
        raise error
    return answer


def _hang_up() -> None:
    for idle in list(_idle.values()):
        while idle:
            _take(idle)


runtime.at_fork(_hang_up)  # redis-py shuts a socket down only in the process that opened it
runtime.at_exit(runtime.REPORT, _hang_up)

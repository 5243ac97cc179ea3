"""Requests to the Redis server, through redis-py's connections and without its pool, which has locks of its own."""

from __future__ import annotations

import contextlib
import sys
from _queue import SimpleQueue
from typing import Any, Callable

from ..base import late, runtime, settings, system
from ..base.errors import attempt
from .choice import refusal

redis = late.Module("redis")

_TIMEOUT_SECONDS = 2.0
_TRIES = 5
# An exception from any other code was raised by one of the job's signal handlers.
_OWN_PACKAGES = ("fsshim", "redis", "socket", "ssl", "gevent", "encodings", "urllib", "logging")

# (URL, the node that the server sent us to) -> connections, each with the identity of its socket
_idle: dict[tuple[str, tuple[str, int] | None], list[tuple[Any, object]]] = {}
# Under gevent: process -> what its thread for requests has to do
_requests: dict[int, SimpleQueue[Any]] = {}


def send(url: str, path: str, *command: object) -> Any:
    try:
        client: Any = redis if late.load(redis) else __import__("redis")
    except ImportError:
        raise refusal("FSSHIM_LOCKS names a Redis server, so install redis-py: pip install redis", path) from None
    handling = sys.exc_info()[1]
    try:
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("socket"):
            return _without_switching(lambda: _to_the_right_node(client, url, command, handling))
        return _to_the_right_node(client, url, command, handling)
    except (client.RedisError, OSError, TypeError, ValueError) as error:  # the last two: a bad option in the URL
        _raise_if_interrupted(error, handling)
        advice = "; a cluster has only database 0" if "cluster mode" in str(error) else ""
        reason = f"cannot use the Redis server in FSSHIM_LOCKS, {settings.without_password(url)}: {error}{advice}"
    raise refusal(reason, path)


def _to_the_right_node(redis: Any, url: str, command: tuple[object, ...], handling: object) -> Any:
    node, steps = None, [command]
    for tries in range(1, _TRIES + 1):
        try:
            return _ask(redis, url, node, steps)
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
                role = _ask(redis, url, node, [("ROLE",)])
                node = (role[1].decode(), role[2]) if role[0] == b"slave" else node
            elif (is_replica or kind == "ConnectionError") and tries < 3:
                hang_up()
            else:
                raise


def _ask(redis: Any, url: str, node: Any, commands: list[Any]) -> Any:
    """The last command's answer. A connection that fails, or is interrupted, is not used again."""
    idle = _idle.setdefault((url, node), [])
    connection = _take(idle)
    if not connection:
        # redis-py 8 would greet with HELLO 3, which older servers and many proxies refuse.
        protocol = {"protocol": 2} if redis.VERSION >= (5,) else {}
        pool = redis.ConnectionPool.from_url(
            url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS, **protocol
        )
        address = {"host": node[0] or pool.connection_kwargs["host"], "port": node[1]} if node else {}
        connection = pool.connection_class(**{**pool.connection_kwargs, **address, "decode_responses": False})
    try:
        for command in commands:
            connection.send_command(*command)
            answer = connection.read_response()
    except BaseException:
        connection.disconnect()  # the collector might do it after the job has reused the number
        raise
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
    found = attempt(system.fstat, connection._sock.fileno())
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


def _without_switching(request: Callable[[], Any]) -> Any:
    """On a thread of our own, or gevent would run a greenlet that then blocks on a lock that this one holds."""
    requests = _requests.get(runtime.process.id)
    if requests is None or sys.is_finalizing():
        requests = SimpleQueue()
        try:
            system.start_thread(_serve, (requests,))  # one for good, since gevent never frees a thread's hub
        except RuntimeError:  # the interpreter is shutting down
            return request()
        _requests[runtime.process.id] = requests
    outcome: SimpleQueue[Any] = SimpleQueue()
    requests.put((request, outcome))
    answer, error = outcome.get()
    if error:
        raise error
    return answer


def _serve(requests: SimpleQueue[Any]) -> None:
    for request, outcome in iter(requests.get, None):
        try:
            outcome.put((request(), None))
        except BaseException as error:
            outcome.put((None, error))


def hang_up() -> None:
    for idle in list(_idle.values()):
        while idle:
            if connection := _take(idle):
                connection.disconnect()

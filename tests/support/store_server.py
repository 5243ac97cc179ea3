"""Runs an object store's server in this process's network namespace, behind a relay that logs each request.

    python -m support.store_server LOG SERVER_COMMAND...

It ends, with the server, when its input does.
"""

import re
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress

from support.waiting import eventually

# Fixed, since the namespace is private.
RELAY, SERVER = ("127.0.0.1", 9000), ("127.0.0.1", 9001)
# No client pipelines its requests, so each one starts a chunk.
REQUEST_LINE = re.compile(rb"([A-Z]+ \S+) HTTP/1\.1\r\n")


def forward(source, target, log=None):
    with suppress(OSError):
        while chunk := source.recv(1 << 20):
            if log and (request := REQUEST_LINE.match(chunk)):
                log.write(request[1] + b"\n")
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(SERVER) as upstream:
            for each in (upstream, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=forward, args=[upstream, self.request], daemon=True)
            answers.start()
            forward(self.request, upstream, self.server.log)
            answers.join()


def is_listening():
    with socket.socket() as connection:
        return connection.connect_ex(SERVER) == 0


def main(log, *command):
    assert not has_routes(), "this must run in a network namespace of its own"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    try:
        eventually(lambda: is_listening() or server.poll() is not None, 120)
        assert is_listening(), "the server did not start"
        socketserver.ThreadingTCPServer.request_queue_size = 128
        relay = socketserver.ThreadingTCPServer(RELAY, Relay)
        relay.daemon_threads, relay.log = True, open(log, "ab", buffering=0)
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        print("up", flush=True)
        sys.stdin.read()
    finally:
        server.kill()
        server.wait()


def has_routes():
    with open("/proc/net/route") as table:
        return len(table.readlines()) > 1


if __name__ == "__main__":
    main(*sys.argv[1:])

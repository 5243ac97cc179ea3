"""A real Redis server on loopback."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

from support import Unavailable


class Server(NamedTuple):
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def ask(self, *words):
        command = ["redis-cli", "-h", "127.0.0.1", "-p", self.port, "--raw", *words]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def redis_server(*options, port_option="--port", cluster=False, program="redis-server"):
    if not shutil.which(program):
        raise Unavailable("redis-server is not installed")
    for _ in range(3):  # somebody else may take the port first
        with socket.socket() as free, socket.socket() as bus:
            for each in free, bus:
                each.bind(("127.0.0.1", 0))
            port, bus_port = free.getsockname()[1], bus.getsockname()[1]
        command = [program, "--bind", "127.0.0.1", "--save", "", "--port", "0", port_option, port, *options]
        command += ["--cluster-enabled", "yes", "--cluster-port", bus_port] if cluster else []
        with tempfile.TemporaryDirectory() as folder:
            with subprocess.Popen(list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, text=True) as process:
                try:
                    if any("Ready to accept" in line for line in process.stdout):
                        yield Server(port, process)
                        return
                finally:
                    process.kill()
    raise AssertionError("redis-server did not start")

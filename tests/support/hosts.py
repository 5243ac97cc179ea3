"""Simulated hosts: each has a name, a boot id and process numbers of its own, and shares the disks."""

import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from support import Unavailable

# Jobs do not run as process 1, which ignores most signals. It ends, with the whole host, when stdin does.
INIT = """
import signal, socket, sys
socket.sethostname(sys.argv[1])
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("up", flush=True)
sys.stdin.read()
"""


class Host:
    def __init__(self, name, folder):
        if not shutil.which("unshare"):
            raise Unavailable("unshare is not installed")
        self._boot_id = folder / f"boot-id-{name}"
        self._boot_id.write_text(f"{uuid.uuid4()}\n")
        as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
        command = ["unshare", *as_root, "--uts", "--pid", "--fork", sys.executable, "-ISc", INIT, name]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        with self._process.stdout as output:
            answer = output.readline().strip()
        if answer != "up":
            self.close()
            raise Unavailable(f"cannot make namespaces: {answer}")

    def launcher(self, pid_fd):
        """The start of a command line that runs the rest on this host, and writes its pid to `pid_fd`."""
        script = Path(__file__).with_name("enter_host.py")
        return [sys.executable, "-IS", str(script), str(self._process.pid), str(self._boot_id), str(pid_fd)]

    def close(self):
        self._process.stdin.close()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            # A job is stuck in a mount, and dies with the unmount.
            self._process.kill()
            self._process.wait()

"""Real filesystem clients behind one interface: see stores.Bucket and guest.NetworkShare.

To try something by hand, with the two mounts in $A and $B:

    PYTHONPATH=tests .nox/current/bin/python -m support.clients smb 'FSSHIM=1 python job.py $A'
"""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from support import guest, stores

STORES = list(stores.PROTOCOLS)
SHARES = list(guest.MOUNTS)


class Clients(ExitStack):
    """Starts each server at its first use, and keeps it for later clients."""

    def __init__(self):
        super().__init__()
        self._servers = {}

    def open(self, kind):
        """A context manager that gives an empty bucket or share."""
        protocol = None if kind in SHARES else stores.PROTOCOLS[kind]
        if protocol not in self._servers:
            self._servers[protocol] = self.enter_context(stores.served(protocol) if protocol else guest.booted())
        return closing((stores.Bucket if protocol else guest.NetworkShare)(self._servers[protocol], kind))


def main(kind, command):
    with Clients() as clients, clients.open(kind) as client:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = shlex.join([f"A={client.path}", f"B={client.other}", f"PATH={path}"])
        command = f"cd {shlex.quote(os.getcwd())}; export {variables}; exec 2>&1; {command}"
        if kind in SHARES:
            done = client.guest.shell(command, timeout=3600, check=False)
            print(done.stdout, end="")
        else:
            with client.counting() as requests:
                done = subprocess.run(["sh", "-c", command])
            print(*requests, f"{len(requests)} requests, {len(requests.changes)} changes", sep="\n", file=sys.stderr)
        return done.returncode


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time-out still unmounts
    sys.exit(main(*sys.argv[1:]))

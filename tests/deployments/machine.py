"""A throwaway view of this machine, in which the docs' commands run as they are written."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support import Unavailable

PROJECT = Path(__file__).resolve().parents[2]
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
NOBODY = 65534
AS_USER = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
# Writes to the system's folders land in the first argument, and the only network is loopback.
SET_UP = """
    for name in etc opt usr var; do
        mkdir "$0/$name" "$0/$name.work"
        mount -t overlay -o "lowerdir=/$name,upperdir=$0/$name,workdir=$0/$name.work" overlay "/$name"
    done
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /mnt
    mkdir /mnt/out
    mount --bind "$1" /mnt/out
    install -d -m 1777 /mnt/home
    hostname localhost
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo  # Slurm's resolver ignores 127.0.0.1
    echo ready
    read -r _
"""
# It carries on from the log's last row, and says which rows it has flushed.
TRAIN = """
import os, sys, time

log, told, rows = "/mnt/out/" + os.environ["RUN"], os.environ["RUN"] + ".flushed", int(os.environ["ROWS"])
with open(log) as file:
    first = len(file.readlines())
with open(log, "a") as file, open(told, "a", buffering=1) as flushed:
    for row in range(first, first + rows):
        file.write(f"{row}\\n")
        file.flush()
        flushed.write(f"{row}\\n")
        time.sleep(0.01)
    if os.environ["THEN"] == "wait" and "SLURM_RESTART_COUNT" not in os.environ:
        time.sleep(300)
    if os.environ["THEN"] == "eat":
        memory = [b"x" * 2**20 for _ in range(1000)]
"""


def numbered(count):
    return "".join(f"{row}\n" for row in range(count))


def recipes(page, heading):
    """The code blocks of a section of the docs."""
    section = (PROJECT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```\w*\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def require(*programs):
    if os.geteuid():
        raise Unavailable("namespaces and control groups need root")
    for program in programs:
        if not shutil.which(program, path=PATH):
            raise Unavailable(f"{program} is not installed")


class Machine:
    """`mount` is at /mnt/out, and jobs start in /mnt/home."""

    def __init__(self, folder, mount):
        require("ip", "nsenter", "setpriv")
        command = ["unshare", "--mount", "--net", "--uts", "--cgroup", "sh", "-ec", SET_UP, folder, mount.path]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"PATH": PATH})
        assert self._holder.stdout.readline() == b"ready\n"
        self._enter = ["nsenter", f"--target={self._holder.pid}", "--mount", "--uts", "--cgroup"]
        self.mount = mount

    def file(self, path):
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def write(self, path, text, mode=0o644):
        self.file(path).parent.mkdir(parents=True, exist_ok=True)
        self.file(path).write_text(text)
        self.file(path).chmod(mode)

    def install(self, script):
        """As root in the clone, and with this machine's network, which pip needs."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("FSSHIM", "PYTHON"))}
        command = [*self._enter, "env", "-C", PROJECT, "sh", "-ec", script]
        subprocess.run(command, env={**variables, "PATH": PATH, "TMPDIR": "/run"}, check=True)

    def start(self, *command, user=False, env=None, **popen):
        command = [*self._enter, "--net", "env", "-C", "/mnt/home", *(AS_USER if user else []), *command]
        variables = {"PATH": PATH, "HOME": "/mnt/home", **(env or {})}
        return subprocess.Popen(list(map(str, command)), env=variables, stdin=subprocess.DEVNULL, text=True, **popen)

    def run(self, *command, check=True, **options):
        process = self.start(*command, stdout=subprocess.PIPE, **options)
        output = process.communicate()[0]
        assert not (check and process.returncode), f"{command} ended with {process.returncode}: {output}"
        return output.strip()

    def new_log(self, name):
        log = self.mount.backing / name
        log.write_text(numbered(1))
        log.chmod(0o666)
        os.chown(log, NOBODY, NOBODY)

    def stored(self, name):
        return (self.mount.backing / name).read_text()

    def rows_flushed(self, name):
        """With the one that a new log has."""
        told = self.file(f"/mnt/home/{name}.flushed")
        return 1 + (len(told.read_text().splitlines()) if told.exists() else 0)

    def close(self):
        self._holder.communicate()

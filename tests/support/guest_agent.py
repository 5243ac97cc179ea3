"""Runs inside the guest of guest.py, and starts the commands that the host asks for.

Each line on the console names a request in the shared folder. Its answer is a file beside it.
"""

import json
import subprocess
import sys
import threading
import traceback
from pathlib import Path

from support.jobs import Jobs


class Agent:
    def __init__(self, disk):
        self._disk = disk
        self._jobs = {}
        self._starting = threading.Lock()

    def shell(self, command):
        return subprocess.run(["sh", "-c", command], stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def python(self, group, args, options, timeout):
        with self._starting:
            if group not in self._jobs:
                self._jobs[group] = Jobs(self._disk / "jobs" / group)
            job = self._jobs[group].start_python(*args, **options)
        return job.finish(timeout, check=False)

    def close(self, group):
        with self._jobs.pop(group, None) or Jobs():
            return subprocess.CompletedProcess([], 0, "", "")

    def serve(self, request):
        try:
            method, *arguments = json.loads(request.read_text())
            done = getattr(self, method)(*arguments)
            answer = [done.returncode, done.stdout, done.stderr]
        except Exception:
            answer = [None, "", traceback.format_exc()]
        request.with_suffix(".part").write_text(json.dumps(answer))
        request.with_suffix(".part").rename(request.with_suffix(".answer"))


def main(folder):
    agent = Agent(folder / "disk")
    (folder / "shared" / "up").touch()
    for line in sys.stdin:
        threading.Thread(target=agent.serve, args=[folder / "shared" / line.strip()], daemon=True).start()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

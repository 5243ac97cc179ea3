"""Starts code in fresh interpreters, with fsshim on or off."""

import itertools
import os
import shutil
import signal
import tempfile
import textwrap
from contextlib import ExitStack, suppress
from pathlib import Path

from support.environments import interpreter
from support.hosts import Host
from support.job import TIMEOUT, Job
from support.waiting import eventually

# The environments are installed without bytecode, so jobs must be allowed to write it.
NOT_INHERITED = ("FSSHIM", "PYTEST_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")

WAIT_FOR_A_LINE = ["sh", "-c", 'read -r _ && exec "$@"', "sh"]


class Jobs:
    """A context manager that kills what it started. `folder` defaults to a temporary one.

    Every method takes these options:

    shim      FSSHIM=1, or the variable unset
    env       more variables; a value of None unsets one
    python    "current", "old", "detectron2" or a path
    cwd       by default `self.cwd`, an empty local folder
    host      the name of a simulated host; jobs that give the same name share it
    prefix    a command to run the interpreter under, such as strace or faketime; `pid` is then its pid
    on_start  called with the Job before the interpreter starts: the place to arm Mount.kill
    """

    def __init__(self, folder=None):
        self._cleanup = ExitStack()
        self._folder = Path(folder or self._cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
        self._numbers = itertools.count(1)
        self._hosts = {}
        self._started = []
        self._scratches = set()
        self._cleanup.callback(self._kill_keepers, patience=0.5)
        self.cwd = self._subfolder("cwd")
        self.scratch = self.scratch_of(None)

    def scratch_of(self, host):
        """FSSHIM_SCRATCH on a host. Real hosts do not share a scratch disk, so these do not either."""
        return self._subfolder("scratch" if host is None else f"scratch-{host}")

    def script(self, code):
        """Write dedented source to a file: spawned children must be able to import their main module."""
        path = self._subfolder("scripts") / f"job{next(self._numbers)}.py"
        path.write_text(textwrap.dedent(code), encoding="utf-8")
        return path

    def run(self, code, *args, **options):
        """Run source to its end. Also takes `timeout` and `check`, and returns a CompletedProcess."""
        __tracebackhide__ = True
        return self.python(self.script(code), *args, **options)

    def cli(self, *args, **options):
        __tracebackhide__ = True
        return self.python("-m", "fsshim", *args, **options)

    def python(self, *args, timeout=TIMEOUT, check=True, **options):
        """Like run, with the interpreter's own arguments."""
        __tracebackhide__ = True
        return self.start_python(*args, **options).finish(timeout, check)

    def start(self, code, *args, **options):
        """Start source and return its Job."""
        return self.start_python(self.script(code), *args, **options)

    def start_python(self, *args, shim=True, env=None, python="current", cwd=None, host=None, prefix=(), on_start=None):
        executable = interpreter(python)
        command = [*(WAIT_FOR_A_LINE if on_start else ()), *prefix, executable, *args]
        variables = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
        variables.update(
            FSSHIM="1" if shim else None,
            FSSHIM_SCRATCH=self.scratch_of(host),
            PATH=f"{executable.parent}{os.pathsep}{os.environ['PATH']}",
            PYTHONUNBUFFERED="1",
            OPENBLAS_NUM_THREADS="1",  # idle ones spin, which slows the other tests
        )
        variables.update(env or {})
        job = Job(
            [str(part) for part in command],
            self._host(host),
            cwd=cwd or self.cwd,
            env={name: str(value) for name, value in variables.items() if value is not None},
        )
        self._started.append(self._cleanup.enter_context(job))
        self._note_scratch(variables["FSSHIM_SCRATCH"])
        if on_start:
            on_start(job)
            job.send()
        return job

    def keepers(self):
        """The pids of fsshim's detached processes, known by these jobs' scratch folders in their command lines."""
        sessions = {job.session for job in self._started}
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                # The sessions come first, since reading a command line can wait for a job that is stuck in a mount.
                if os.getsid(pid) not in sessions:
                    command = Path(f"/proc/{pid}/cmdline").read_bytes()
                    if any(scratch in command for scratch in self._scratches):
                        found.append(pid)
        return found

    def kill_everything(self, job):
        """End a job as the loss of its host would: nothing is left to publish for it."""
        # Stopped first, so that it cannot start another keeper.
        job.signal_group(signal.SIGSTOP)
        self._kill_keepers(patience=30)
        job.signal_group(signal.SIGKILL)
        job.wait()
        self._kill_keepers(patience=30)

    def end_like_a_scheduler(self, job):
        """Kill every process of a job at once, and delete its scratch."""
        self.kill_everything(job)
        shutil.rmtree(self.scratch)
        self.scratch.mkdir()

    def _kill_keepers(self, patience):
        def none_left():
            keepers = self.keepers()
            for pid in keepers:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not keepers

        eventually(none_left, patience)

    def _note_scratch(self, folder):
        # A folder outside the tests' own, such as /tmp, may serve other people's processes.
        if folder and self._folder.parent in Path(os.path.abspath(folder)).parents:
            self._scratches.add(os.fsencode(f"{os.path.abspath(folder)}/fsshim-"))

    def _host(self, name):
        if name is not None and name not in self._hosts:
            self._hosts[name] = Host(name, self._folder)
            self._cleanup.callback(self._hosts[name].close)
        return self._hosts.get(name)

    def _subfolder(self, name):
        path = self._folder / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

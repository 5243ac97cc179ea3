"""A running job: its output, its input and its end."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

TIMEOUT = 120


class Output:
    """Drains a pipe as it fills, so that a talkative job never blocks."""

    def __init__(self, pipe):
        self.data = bytearray()
        self.ended = False
        self.changed = threading.Condition()
        threading.Thread(target=self._drain, args=[pipe], daemon=True).start()

    def _drain(self, pipe):
        with pipe:
            while not self.ended:
                chunk = pipe.read(1 << 16)
                with self.changed:
                    self.data += chunk
                    self.ended = not chunk
                    self.changed.notify_all()

    def wait(self, condition, deadline):
        with self.changed:
            self.changed.wait_for(lambda: self.ended or condition(), deadline - time.monotonic())
            return condition()

    def __str__(self):
        return self.data.decode(errors="replace")


class Job:
    """`pid` is the interpreter's, as this process sees it, on a simulated host too."""

    def __init__(self, command, host, **popen):
        self.args = command
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        # A session of its own, so that its children can be killed with it.
        popen.update(pipes, bufsize=0, start_new_session=True)
        if host is None:
            self._process = subprocess.Popen(command, **popen)
            self.pid = self._process.pid
        else:
            ours, theirs = os.pipe()
            with open(ours) as reader:
                with open(theirs, "w"):
                    self._process = subprocess.Popen([*host.launcher(theirs), *command], pass_fds=[theirs], **popen)
                self.pid = int(reader.readline() or self._process.pid)
        self._stdout, self._stderr = Output(self._process.stdout), Output(self._process.stderr)
        self._position = 0
        self.session = self._process.pid

    @property
    def stdout(self):
        """Everything printed so far, as text."""
        return str(self._stdout)

    @property
    def stderr(self):
        return str(self._stderr)

    @property
    def returncode(self):
        return self._process.poll()

    def poll(self):
        return self._process.poll()

    def send(self, line=""):
        """Give the job one line, for its input()."""
        try:
            self._process.stdin.write(f"{line}\n".encode())
        except BrokenPipeError:
            raise self._failure("no longer reads its input") from None

    def expect(self, text="", timeout=TIMEOUT):
        """Return the next line of stdout that contains `text`, passing over the others."""
        __tracebackhide__ = True
        data, deadline = self._stdout.data, time.monotonic() + timeout
        while self._stdout.wait(lambda: data.find(b"\n", self._position) >= 0, deadline):
            end = data.find(b"\n", self._position)
            line, self._position = data[self._position : end].decode(errors="replace"), end + 1
            if text in line:
                return line
        if self._stdout.ended:
            self._stderr.wait(lambda: False, time.monotonic() + 1)
            raise self._failure(f"ended without printing {text!r}")
        raise self._failure(f"did not print {text!r} within {timeout} s")

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def signal_group(self, number):
        """Signal the job and its children, as a terminal or a scheduler does."""
        # Once the leader is reaped, a process with its number is a stranger.
        if self.poll() is None or not os.path.exists(f"/proc/{self.session}"):
            with suppress(ProcessLookupError):
                os.killpg(self.session, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=TIMEOUT):
        """Return the exit status, whatever it is."""
        __tracebackhide__ = True
        try:
            return self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self._failure(f"did not end within {timeout} s") from None

    def finish(self, timeout=TIMEOUT, check=True):
        """Close the job's input, wait for it and all its output, and return a CompletedProcess."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        self._process.stdin.close()
        for output in (self._stdout, self._stderr):
            output.wait(lambda: False, deadline)
            if not output.ended:
                state = "did not end" if self.poll() is None else "ended, but a child kept its output open"
                raise self._failure(f"{state} within {timeout} s")
        status = self.wait(timeout)
        if check and status:
            raise self._failure(f"ended with status {status}")
        return subprocess.CompletedProcess(self.args, status, self.stdout, self.stderr)

    def close(self):
        """Kill the job and the children in its process group."""
        self.kill()
        # Bounded, because a process that is stuck in a mount dies only with the unmount.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self.signal_group(signal.SIGKILL)
        self._process.stdin.close()

    def _failure(self, what):
        return AssertionError(
            f"the job {what}: {' '.join(self.args)}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

"""A process that makes lock calls on request, so that a test can interleave several."""

PROGRAM = """
import errno, fcntl, os, signal, struct, sys, threading, time
from fcntl import LOCK_EX as EX, LOCK_NB as NB, LOCK_SH as SH, LOCK_UN as UN

path = sys.argv[1]
lock = getattr(fcntl, sys.argv[2])
for line in sys.stdin:
    try:
        exec(line)
        print("-> ok")
    except OSError as error:
        print("->", "busy" if error.errno in (errno.EAGAIN, errno.EACCES) else errno.errorcode.get(error.errno), error)
    except RuntimeError as error:
        print("-> RuntimeError", error)
"""


class Locker:
    """Its statements see `path`, `lock` (flock or lockf), and `file`, which is open unless `mode` is None."""

    def __init__(self, jobs, path, family="flock", mode="a+", **options):
        self.job = jobs.start(PROGRAM, path, family, **options)
        self.message = ""
        if mode:
            self.do(f"file = open(path, {mode!r})")

    def begin(self, statement):
        self.job.send(statement)

    def result(self):
        """One of "ok", "busy" or an error's name. `message` has the error's text."""
        __tracebackhide__ = True
        _, outcome, *message = self.job.expect("->").split(" ", 2)
        self.message = "".join(message)
        return outcome

    def ask(self, statement):
        __tracebackhide__ = True
        self.begin(statement)
        return self.result()

    def do(self, statement):
        __tracebackhide__ = True
        assert self.ask(statement) == "ok", f"{statement}: {self.message}\n{self.job.stderr}"

    def can_lock(self, kind="EX"):
        """Try once, and let go again."""
        outcome = self.ask(f"lock(file, {kind} | NB); lock(file, UN)")
        assert outcome in ("ok", "busy"), self.message
        return outcome == "ok"


def two_hosts(mount, profile, **overrides):
    """One folder, mounted twice."""
    first = mount(profile, **overrides)
    return first, mount(profile, backing=first.backing, **overrides)


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))

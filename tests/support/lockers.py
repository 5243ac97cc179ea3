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


# Makes this process and its children see a kernel before 3.15: fcntl commands 36 to 38 give EINVAL.
OLD_KERNEL = """
import ctypes, os, struct
number = {"x86_64": 72, "aarch64": 25}[os.uname().machine]
steps = [(0x20, 0, 0, 0), (0x15, 0, 4, number), (0x20, 0, 0, 24), (0x35, 0, 2, 36), (0x25, 1, 0, 38)]
steps += [(6, 0, 0, 0x50000 | 22), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(program))) == 0
"""

# `sweep(work, check)` interrupts `work` at each line that fsshim executes for it in turn, and checks after each.
SWEEP = """
import os, sys, fsshim

def sweep(work, check, step=1):
    package = os.path.dirname(fsshim.__file__)
    work()
    for chosen in range(0, 10**6, step):
        lines, place, error = iter(range(10**6)), [], (KeyboardInterrupt, TimeoutError)[chosen // step % 2]

        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(package):
                return None
            if event == "line" and next(lines) == chosen:
                place.append(f"{error.__name__} at {frame.f_code.co_filename}:{frame.f_lineno}")
                raise error
            return trace

        try:
            sys.settrace(trace)
            work()
        except error:
            check(place)  # while the traceback still keeps every frame alive
        else:
            sys.settrace(None)
            assert not place, f"swallowed: {place}"
            return chosen
"""

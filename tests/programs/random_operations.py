"""Does the same random file operations in two folders, and fails when their results differ.

Usage: random_operations.py DISK MOUNT SEED EXAMPLES
"""

import ctypes
import itertools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

FILES = st.sampled_from(["a", "a", "a", "b é?#", "d/a"])
FOLDERS = st.sampled_from(["d", "e", "d/e"])
MODES = st.sampled_from(["rb", "wb", "wb", "xb", "ab", "ab", "r+b", "w+b", "a+b"])
FLAGS = st.sampled_from(
    [
        (os.O_RDWR | os.O_CREAT, "r+b"),
        (os.O_RDWR | os.O_CREAT | os.O_EXCL, "w+b"),
        (os.O_RDWR | os.O_CREAT | os.O_EXCL, "wb"),
        (os.O_WRONLY | os.O_CREAT | os.O_TRUNC, "wb"),
        (os.O_WRONLY | os.O_CREAT | os.O_APPEND, "ab"),
        (os.O_WRONLY, "wb"),
    ]
)
DATA = st.binary(min_size=1, max_size=12)
OFFSETS = st.integers(0, 24)
WHICH = st.integers(0, 3)
# Until a job has run for this long, it cannot have used up its allowance, and every close publishes.
PROMPT_UNTIL = time.monotonic() + 5

libc = ctypes.CDLL(None)
runs = itertools.count()
has_handles = precondition(lambda machine: machine.handles)


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except OSError as error:
        return type(error), error.errno


def put(path, mode, data):
    with open(path, mode) as file:
        file.write(data)


def in_a_child(action):
    """The child's wait status, in which an error shows as its number."""
    pid = os.fork()
    if pid == 0:
        status = 255
        try:
            action()
            status = 0
        except OSError as error:
            status = error.errno or 254
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1]


def read_in_c(path):
    """The bytes that native code sees, or None."""
    descriptor, buffer = libc.open(os.fsencode(path), os.O_RDONLY), ctypes.create_string_buffer(1 << 16)
    if descriptor < 0:
        return None
    size = libc.read(descriptor, buffer, len(buffer))
    libc.close(descriptor)
    return buffer.raw[:size] if size >= 0 else None


class Files(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        run = str(next(runs))
        self.roots = [Path(root, run) for root in sys.argv[1:3]]
        for root in self.roots:
            (root / "d").mkdir(parents=True)
        self.handles = []
        self.worker_died = False

    def on_paths(self, action):
        on_disk, on_mount = (outcome(action, root) for root in self.roots)
        assert on_disk == on_mount, (on_disk, on_mount)

    def on_handle(self, which, action):
        on_disk, on_mount = (outcome(action, file) for file in self.handles[which % len(self.handles)])
        assert on_disk == on_mount, (on_disk, on_mount)

    def keep_open(self, opener):
        pair = [outcome(opener, root) for root in self.roots]
        if any(isinstance(result, tuple) for result in pair):
            assert pair[0] == pair[1], pair
        else:
            self.handles.append(pair)

    @rule(name=FILES, mode=MODES, buffering=st.sampled_from([0, 4096]))
    def open(self, name, mode, buffering):
        self.keep_open(lambda root: open(root / name, mode, buffering))

    @rule(name=FILES, how=FLAGS)
    def open_descriptor(self, name, how):
        self.keep_open(lambda root: open(os.open(root / name, how[0]), how[1], 0))

    @has_handles
    @rule(which=WHICH, data=DATA, at=st.none() | OFFSETS)
    def write(self, which, data, at):
        self.on_handle(which, lambda file: (at is None or file.seek(at), file.write(data), file.flush(), file.tell()))

    @has_handles
    @rule(which=WHICH, at=OFFSETS, whence=st.sampled_from([os.SEEK_SET, os.SEEK_SET, os.SEEK_END]))
    def read(self, which, at, whence):
        self.on_handle(which, lambda file: (file.seek(-at if whence else at, whence), file.read()))

    @has_handles
    @rule(which=WHICH, size=OFFSETS)
    def truncate(self, which, size):
        self.on_handle(which, lambda file: file.truncate(size))

    @has_handles
    @rule(which=WHICH)
    def fsync(self, which):
        self.on_handle(which, os.fsync)

    @has_handles
    @rule(which=WHICH)
    def close(self, which):
        self.on_handle(which, lambda file: file.close())
        self.handles.pop(which % len(self.handles))

    @rule(name=FILES, mode=st.sampled_from(["wb", "ab"]), data=DATA)
    def write_file(self, name, mode, data):
        self.on_paths(lambda root: put(root / name, mode, data))

    @rule(name=FILES, modes=st.tuples(MODES, MODES), data=DATA)
    def open_twice_and_write_in_turns(self, name, modes, data):
        count = len(self.handles)
        for mode in modes:
            self.open(name=name, mode=mode, buffering=0)
        for turn, which in enumerate([*range(count, len(self.handles))][::-1] * 2):
            self.write(which=which, data=data * turn + b"|", at=None)

    @rule(name=FILES, mode=st.sampled_from(["wb", "ab", "r+b"]), data=DATA)
    def write_file_in_a_child(self, name, mode, data):
        self.on_paths(lambda root: in_a_child(lambda: put(root / name, mode, data)))

    @has_handles
    @rule(which=WHICH, data=DATA)
    def write_in_a_child(self, which, data):
        self.on_handle(which, lambda file: in_a_child(lambda: (file.write(data), file.flush())))

    @rule(name=FILES, mode=st.sampled_from(["wb", "ab", "a+b"]), data=DATA)
    def terminate_a_worker(self, name, mode, data):
        def work(path):
            file = open(path, mode)
            file.write(data)
            file.flush()
            os.kill(os.getpid(), signal.SIGTERM)

        self.on_paths(lambda root: in_a_child(lambda: work(root / name)))
        self.worker_died = True

    # Those that run at the same time append the same bytes, so their order does not show.

    @rule(names=st.lists(FILES, min_size=2, max_size=3), data=DATA)
    def append_in_threads(self, names, data):
        with ThreadPoolExecutor(len(names)) as pool:
            self.on_paths(lambda root: list(pool.map(lambda name: outcome(put, root / name, "ab", data), names)))

    @rule(name=FILES, other=FILES, data=DATA, microseconds=st.integers(1, 3000))
    def append_while_a_signal_handler_appends(self, name, other, data, microseconds):
        def both(root):
            handled = []
            signal.signal(signal.SIGALRM, lambda *_: handled.append(outcome(put, root / other, "ab", data)))
            signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
            own = outcome(put, root / name, "ab", data)
            while not handled:
                time.sleep(0.001)
            return own, handled

        self.on_paths(both)

    @has_handles
    @rule(which=WHICH)
    def close_in_a_thread(self, which):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.close, which).result()

    @rule(name=FILES)
    def read_closed_file_in_c(self, name):
        on_disk, on_mount = (root / name for root in self.roots)
        writers = [os.fstat(file.fileno()) for file, _ in self.handles if file.writable()]
        if on_disk.is_file() and any(os.path.samestat(on_disk.stat(), writer) for writer in writers):
            return
        deadline = time.monotonic() + (60 if self.worker_died or time.monotonic() > PROMPT_UNTIL else 0)
        while read_in_c(on_disk) != (seen := read_in_c(on_mount)):
            assert time.monotonic() < deadline, (read_in_c(on_disk), seen)
            time.sleep(0.05)

    @rule(name=FILES)
    def read_file(self, name):
        self.on_paths(lambda root: ((root / name).read_bytes(), (root / name).stat().st_size))

    @rule(name=FILES, size=OFFSETS)
    def truncate_file(self, name, size):
        self.on_paths(lambda root: os.truncate(root / name, size))

    @rule(source=FILES | FOLDERS, destination=FILES | FOLDERS)
    def rename(self, source, destination):
        # A stated limit: a reader keeps the bytes that its file had when it was moved by copying.
        for pair in [pair for pair in self.handles if not pair[0].writable()]:
            self.close(self.handles.index(pair))
        self.on_paths(lambda root: os.replace(root / source, root / destination))

    @rule(name=FILES)
    def unlink(self, name):
        self.on_paths(lambda root: os.unlink(root / name))

    @rule(name=FOLDERS, action=st.sampled_from(["mkdir", "rmdir"]))
    def change_folder(self, name, action):
        self.on_paths(lambda root: getattr(os, action)(root / name))

    @rule(name=st.sampled_from([".", "d"]))
    def list(self, name):
        self.on_paths(lambda root: sorted(os.listdir(root / name)))
        self.on_paths(lambda root: sorted((e.name, e.is_dir() or e.stat().st_size) for e in os.scandir(root / name)))

    def teardown(self):
        while self.handles:
            self.close(0)
        self.on_paths(lambda root: {str(p.relative_to(root)): p.is_dir() or p.read_bytes() for p in root.rglob("*")})


chosen = settings(
    max_examples=int(sys.argv[4]),
    stateful_step_count=30,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking takes minutes on a mount
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
run_state_machine_as_test(seed(int(sys.argv[3]))(Files), settings=chosen)

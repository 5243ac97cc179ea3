"""Does the same random file operations in two folders, and fails when their results differ.

Usage: random_operations.py DISK MOUNT SEED EXAMPLES
"""

import itertools
import os
import sys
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

runs = itertools.count()
has_handles = precondition(lambda machine: machine.handles)


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except OSError as error:
        return type(error), error.errno


class Files(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        run = str(next(runs))
        self.roots = [Path(root, run) for root in sys.argv[1:3]]
        for root in self.roots:
            (root / "d").mkdir(parents=True)
        self.handles = []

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
        def write(root):
            with open(root / name, mode) as file:
                file.write(data)

        self.on_paths(write)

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

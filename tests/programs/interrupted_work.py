"""Does one piece of work in many children, and raises in each at another of the lines that fsshim executes.

Usage: interrupted_work.py WORK NOTES. Each line of input is `FOLDER EXCEPTION N`, and is answered with the child's
exit status. The child leaves what happened in NOTES/FOLDER, and its stderr beside that. With N = 0 it raises nothing
and notes every line. After a TimeoutError it does the work again, as jobs do.
"""

import builtins
import fcntl
import gc
import importlib
import os
import posix
import signal
import sqlite3
import sys
from contextlib import closing

import fsshim

PACKAGE = os.path.dirname(fsshim.__file__) + os.sep
left_open = []


def append(note):
    with open("file", "a") as log:
        log.write("new\n")
        note("written")


def append_and_exit(note):
    left_open.append(open("file", "a"))
    left_open[-1].write("new\n")
    left_open[-1].flush()
    note("written")


def update(note):
    with open("file", "r+") as file:
        file.write("new")
        note("written")


def rewind(note):
    with open("file", "w") as file:
        file.write("???\n")
        file.seek(0)
        file.write("new")
        note("written")


def replace(note):
    if os.access("temporary", os.F_OK):
        os.replace("temporary", "file")
    note("written")


def move_tree(note):
    if os.access("from", os.F_OK):
        os.rename("from", "to")
    note("written")


def save_hdf5(note):
    with sys.modules["h5py"].File("file.h5", "w") as file:
        file["new"] = 1
        note("written")


def commit(note):
    with closing(sqlite3.connect("file.db")) as database:
        database.execute("INSERT OR IGNORE INTO t VALUES (2)")
        database.commit()
        note("written")


def lock(note):
    with open("file") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        fcntl.flock(file, fcntl.LOCK_UN)


def child(work, notes, kind, remaining):
    # Everything that the tracer uses is local, since it still runs while the interpreter takes modules apart.
    descriptor, write, package = posix.open(notes, os.O_WRONLY | os.O_CREAT | os.O_APPEND), posix.write, PACKAGE
    posix.dup2(posix.open(f"{notes}.stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    is_counting, mark = remaining == 0, ("from the sweep",)

    def note(text):
        write(descriptor, f"{text}\n".encode())

    def trace(frame, event, _):
        nonlocal remaining
        if not frame.f_code.co_filename.startswith(package):
            return None
        if event == "line":
            remaining -= 1
            if is_counting or remaining == 0:
                note(f"at {frame.f_code.co_filename[len(package) :]}:{frame.f_lineno}")
            if remaining == 0:
                raise kind(*mark)  # this also ends the tracing
        return trace

    def in_finalizer(report):
        is_ours = report.exc_value.args == mark
        note("discarded" if is_ours else f"finalizer failed: {report.exc_value!r} in {type(report.object).__name__}")

    sys.unraisablehook = in_finalizer
    signal.alarm(60)
    sys.settrace(trace)
    try:
        work(note)
        if work is not append_and_exit:
            sys.settrace(None)
        note("returned")
    except BaseException as error:
        note("arrived" if type(error) is kind and error.args == mark else f"became {error!r}")
        print(*getattr(error, "__notes__", ()), file=sys.stderr)
    else:
        if is_counting:
            note(" ".join(["modules", *(name for name in sys.modules if name.startswith("fsshim."))]))
        return
    if kind is TimeoutError:
        gc.collect()
        note("again")
        work(lambda _: None)


def serve(name, notes):
    if name == "save_hdf5":
        importlib.import_module("h5py")
    gc.freeze()  # spares each child's exit a walk over all that was imported
    for line in sys.stdin:
        if line.startswith("modules"):
            for module in line.split()[1:]:
                importlib.import_module(module)
            gc.freeze()
            continue
        folder, exception, number = line.split()
        pid = os.fork()
        if pid == 0:
            os.chdir(folder)
            child(globals()[name], f"{notes}/{folder}", getattr(builtins, exception), int(number))
            return
        print("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


serve(*sys.argv[1:])

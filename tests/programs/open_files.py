"""Deletes and replaces files that are open: `open_files.py FOLDER [THE SAME FOLDER ON ANOTHER HOST]`.

With a second folder, that host is the only reader. Prints each case with "ok" or its errno.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager


def write(path, text="old"):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    pathlib.Path(path).write_text(text)
    return path


@contextmanager
def another_program(path):
    with open(path) as file:
        command = ["bash", "-c", f"read -r _; cat <&{file.fileno()}"]
        reader = subprocess.Popen(command, pass_fds=[file.fileno()], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        yield
    finally:
        kept = reader.communicate(b"\n")[0]
    assert kept == b"old"


@contextmanager
def the_caller(path):
    with open(path) as file:
        yield
        assert file.read() == "old"


def fresh_run(reading):
    with reading(write("run/events")):
        shutil.rmtree("run")
        os.mkdir("run")
        assert os.listdir("run") == [] and os.listdir() == ["run"]


def replace(reading):
    with reading(write("labels")):
        os.replace(write("labels.new", "new"), "labels")
        assert pathlib.Path("labels").read_text() == "new" and os.listdir() == ["labels"]


def reuse_the_name(reading):
    with reading(write("log")):
        pathlib.Path("log").unlink()
        assert not os.path.exists("log") and not list(pathlib.Path().glob("*"))
        write("log", "new")


def temporary_folder(reading):
    folder = tempfile.TemporaryDirectory(dir=".")
    with reading(write(f"{folder.name}/deep/er/file")):
        folder.cleanup()
        assert os.listdir() == []


def parents(reading):
    with reading(write("a/b/c/file")):
        os.remove("a/b/c/file")
        os.removedirs("a/b/c")
        assert os.listdir() == []


def onto_an_emptied_folder(reading):
    write("new/file", "new")
    with reading(write("run/file")):
        os.remove("run/file")
        os.rename("new", "run")


def move_the_folder(reading):
    with reading(write("run/sub/log")):
        os.rename("run", "done")


def read_on_another_host(reading):
    with open(os.path.join(sys.argv[2], os.path.basename(os.getcwd()), write("run/events"))):
        shutil.rmtree("run")
        os.mkdir("run")
        assert os.listdir("run") == [] and os.listdir() == ["run"]


CASES = [fresh_run, replace, reuse_the_name, temporary_folder, parents, onto_an_emptied_folder, move_the_folder]

if __name__ == "__main__":
    runs = [(case, reading) for case in CASES for reading in (the_caller, another_program)]
    for case, reading in [(read_on_another_host, the_caller)] if sys.argv[2:] else runs:
        name = f"{case.__name__}-{reading.__name__}"
        os.mkdir(os.path.join(sys.argv[1], name))
        os.chdir(os.path.join(sys.argv[1], name))
        try:
            case(reading)
            print(name, "ok")
        except (OSError, AssertionError) as error:
            print(name, getattr(error, "errno", "wrong"))
            sys.excepthook(*sys.exc_info())

"""TMPDIR on a mount that refuses sockets and named pipes."""

import errno
import tempfile
from pathlib import Path

import pytest

from support.trees import contents

MULTIPROCESSING = """
    import multiprocessing as mp

    def send_a_pipe(queue, done):
        ours, theirs = mp.Pipe()
        ours.send("through a pipe")
        queue.put(theirs)
        done.wait()

    if __name__ == "__main__":
        with mp.get_context("fork").Manager() as manager:
            print(manager.dict(a=1)["a"])
        context = mp.get_context("forkserver")
        queue, done = context.Queue(), context.Event()
        child = context.Process(target=send_a_pipe, args=[queue, done])
        child.start()
        print(queue.get().recv())
        done.set()
        child.join()
"""
DATA_LOADER = """
    import sys, torch
    for strategy in "file_descriptor", "file_system":
        torch.multiprocessing.set_sharing_strategy(strategy)
        options = {"batch_size": 4, "num_workers": 2, "multiprocessing_context": "fork", "timeout": int(sys.argv[1])}
        try:
            print(sum(int(batch.sum()) for batch in torch.utils.data.DataLoader(torch.arange(16), **options)))
        except RuntimeError:
            print("failed")
"""
SOCKETS = """
    import os, socket
    def failure(call, *args):
        try:
            call(*args)
        except OSError as error:
            return error.errno

    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("é s")
        server.listen()
        print(server.getsockname(), failure(socket.socket(socket.AF_UNIX).bind, b"\\xc3\\xa9 s"))
        print(client.connect_ex("é s"), client.send(b"a"), server.accept()[0].recv(1))
    print(failure(socket.socket(socket.AF_UNIX).connect, "é s"), failure(socket.socket(socket.AF_UNIX).bind, "no/s"))
    os.unlink("é s")
    print(failure(socket.socket(socket.AF_UNIX).connect, "é s"))
"""
LINKS = pytest.mark.parametrize("symlink", [None, errno.EPERM], ids=["links", "no links"])


@pytest.fixture
def short_path():
    """For a mount point: a socket's address has room for about a hundred bytes."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder) / "m"


@LINKS
@pytest.mark.parametrize("python", ["py38", "py314"])
def test_multiprocessing(python, symlink, short_path, mount, jobs):
    m = mount("no-sockets", point=short_path, symlink=symlink)
    options = {"env": {"TMPDIR": m.path}, "python": python}
    assert "Errno 95" in jobs.run(MULTIPROCESSING, shim=False, check=False, **options).stderr
    before = contents(m.backing)
    done = jobs.run(MULTIPROCESSING, **options)
    assert done.stdout == "1\nthrough a pipe\n" and "does not support sockets" in done.stderr
    assert contents(m.backing) == before


def test_a_data_loader(short_path, mount, jobs):
    env = {"TMPDIR": mount("no-sockets", point=short_path, symlink=errno.EPERM).path}
    assert jobs.run(DATA_LOADER, 3, env=env, shim=False).stdout == "failed\n" * 2
    assert jobs.run(DATA_LOADER, 60, env=env).stdout == "120\n" * 2


@LINKS
def test_a_socket_behaves_as_on_a_disk(symlink, mount, jobs):
    m = mount("no-sockets", symlink=symlink)
    assert jobs.run(SOCKETS, cwd=m.path).stdout == jobs.run(SOCKETS, shim=False).stdout
    assert contents(m.backing) == {} and not list(jobs.scratch.glob("*/endpoints/*"))


@LINKS
def test_a_datagram_reaches_its_socket(symlink, mount, jobs):
    code = """
        import socket
        server, client = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
        server.bind("socket")
        print(client.sendto(b"row", "socket"), server.recv(9))
    """
    assert jobs.run(code, cwd=mount("no-sockets", symlink=symlink).path).stdout == "3 b'row'\n"


def test_a_named_pipe_works_where_there_are_links(mount, jobs):
    code = """
        import os, subprocess
        os.mkfifo("pipe")
        subprocess.Popen("echo through > pipe", shell=True)
        print(open("pipe").read(), end="")
        os.unlink("pipe")
    """
    m = mount("no-sockets")
    assert "Errno 95" in jobs.run(code, cwd=m.path, shim=False, check=False).stderr
    assert jobs.run(code, cwd=m.path).stdout == "through\n" and contents(m.backing) == {}
    assert "use a local folder" in jobs.run(code, cwd=mount("no-sockets", symlink=errno.EPERM).path, check=False).stderr


def test_a_mount_that_has_sockets_is_asked_nothing_more(mount, jobs):
    code = "import socket; socket.socket(socket.AF_UNIX).bind('s')"
    native, shimmed = mount("healthy"), mount("healthy")
    jobs.run(code, cwd=native.path, shim=False)
    jobs.run(code, cwd=shimmed.path)
    assert len(shimmed.log) == len(native.log) and (shimmed.backing / "s").is_socket()

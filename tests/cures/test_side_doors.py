"""Ways of writing that do not pass through `open`."""

import pytest

from support.trees import contents

WAYS = """
    import functools, io, os, pathlib, py_compile, sys

    top = sys.argv[1]
    folder = os.open(top, os.O_RDONLY)

    class Counting(io.FileIO, io.RawIOBase):
        pass

    def go_back(file):
        with file:
            file.write(b"????body")
            file.seek(0)
            file.write(b"head")

    def new(name):
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=folder)
        os.write(descriptor, b"????body")
        return descriptor

    def fileio(name):
        go_back(io.FileIO(pathlib.Path(top, name), "w"))

    def fileio_appends(name):
        for part in b"head", b"body":
            with io.BufferedWriter(io.FileIO(f"{top}/{name}", "ab")) as file:
                file.write(part)

    def fileio_on_a_descriptor(name):
        go_back(io.FileIO(os.open(f"{top}/{name}", os.O_WRONLY | os.O_CREAT), "w"))

    def subclass(name):
        go_back(Counting(f"{top}/{name}", "w"))

    def opener(name):
        go_back(open(name, "wb", opener=functools.partial(os.open, dir_fd=folder)))

    def pwrite(name):
        os.pwrite(descriptor := new(name), b"head", 0)
        os.close(descriptor)

    def pwrite_ahead(name):
        descriptor = os.open(f"{top}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        os.pwritev(descriptor, [b"bo", b"dy"], 4)
        os.write(descriptor, b"head")
        os.close(descriptor)

    def lseek(name):
        assert os.lseek(descriptor := new(name), -8, os.SEEK_END) == 0
        os.write(descriptor, b"head")
        os.close(descriptor)

    def dir_fd(name):
        os.mkdir("drafts", dir_fd=folder)
        os.close(new("drafts/file"))
        os.close(new(name))
        descriptor = os.open("drafts/file", os.O_RDWR, dir_fd=folder)
        os.write(descriptor, b"head")
        assert os.stat("drafts/file", dir_fd=folder).st_size == 8
        os.close(descriptor)
        os.chmod("drafts/file", 0o644, dir_fd=folder)
        os.utime("drafts/file", dir_fd=folder)
        os.replace("drafts/file", name, src_dir_fd=folder, dst_dir_fd=folder)
        os.rmdir("drafts", dir_fd=folder)

    for way in fileio, fileio_appends, fileio_on_a_descriptor, subclass, opener, pwrite, pwrite_ahead, lseek, dir_fd:
        try:
            way(way.__name__)
            if open(f"{sys.argv[2]}/{way.__name__}").read() == "headbody":
                print(way.__name__)
        except OSError as error:
            print(way.__name__, error, file=sys.stderr)
"""


@pytest.mark.parametrize("profile", ["s3", "hdfs-defaults", "alluxio"])
def test_they_get_the_same_fallbacks(profile, mount, jobs):
    m = mount(profile)
    assert set(jobs.run(WAYS, m.path, m.backing, shim=False).stdout.split()) <= {"fileio_appends"}
    m = mount(profile)
    done = jobs.run(WAYS, m.path, m.backing)
    assert len(done.stdout.split()) == 9, done.stderr
    assert contents(m.backing) == dict.fromkeys(done.stdout.split(), b"headbody")


def test_pwrite_in_order_needs_no_copy(mount, jobs):
    m = mount("hdfs-defaults")
    code = """
        import os
        descriptor = os.open("file", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for offset in range(0, 9, 3):
            os.pwrite(descriptor, b"abc", offset)
        os.close(descriptor)
    """
    assert jobs.run(code, cwd=m.path).stderr == ""
    assert contents(m.backing) == {"file": b"abc" * 3} and m.bytes_written == 9


def test_a_file_object_refuses_pickling_and_warns_when_dropped_as_on_a_disk(mount, jobs):
    code = """
        import pickle, warnings
        for mode, buffering in ("wb", 0), ("wb", -1), ("w+b", -1), ("a", -1):
            file = open(f"{mode}{buffering}", mode, buffering)
            for protocol in 0, pickle.HIGHEST_PROTOCOL:
                try:
                    pickle.dumps(file, protocol)
                except TypeError:
                    print("refused")
            with warnings.catch_warnings(record=True, action="always") as caught:
                del file
            print([warning.category.__name__ for warning in caught])
    """
    assert jobs.run(code, cwd=mount("s3").path).stdout == jobs.run(code, shim=False).stdout


def test_fileio_on_a_disk_is_the_c_class(jobs):
    code = """
        import _io, io, pickle, sys

        class Child(io.FileIO):
            pass

        made, opened, child = io.FileIO("file", mode="w"), open("file", "rb").raw, Child("file")
        assert type(made) is _io.FileIO and made.name == "file" and made.mode == "wb"
        assert all(isinstance(file, io.FileIO) and isinstance(file, io.RawIOBase) for file in (made, opened, child))
        assert not isinstance(made, Child) and not isinstance(io.BytesIO(), io.FileIO)
        assert issubclass(_io.FileIO, io.FileIO) and pickle.loads(pickle.dumps(io.FileIO)) is io.FileIO
        assert "fsshim.calls" not in sys.modules
    """
    jobs.run(code)


@pytest.mark.parametrize("profile", ["azureml", "hdfs"])
def test_py_compile_stores_bytecode_and_an_import_gives_up_in_silence(profile, mount, jobs):
    m = mount(profile)
    (m.backing / "module.py").write_text("print('run')")
    code = "import py_compile\nfor _ in range(2): py_compile.compile('module.py', 'module.pyc', doraise=True)"
    assert "OSError" in jobs.run(code, cwd=m.path, shim=False, check=False).stderr
    jobs.run(code, cwd=m.path)
    assert set(contents(m.backing)) == {"module.py", "module.pyc"}
    assert jobs.python(m.backing / "module.pyc", shim=False).stdout == "run\n"
    m.reset()
    assert jobs.python("-c", "import py_compile, module", cwd=m.path).stderr == ""
    assert all("__pycache__" in str(change) for change in m.log)

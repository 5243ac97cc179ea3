"""Python 3.14 starts without `io`, has new ways into the filesystem, and starts workers through a fork server."""

import errno

from support.trees import contents

JOB = """
    import multiprocessing, pathlib, shutil, tempfile

    def append(text):
        with open("log", "a") as log:
            log.write(text)

    if __name__ == "__main__":
        append("1")
        with pathlib.Path("log").open("a") as log:
            log.write("2")
        worker = multiprocessing.Process(target=append, args=["3"])
        worker.start()
        worker.join()
        with tempfile.TemporaryDirectory(dir=".") as folder:
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                file.write(b"ab")
                file.seek(0)
                assert file.read() == b"ab"
            pathlib.Path("log").copy_into(folder, preserve_metadata=True).move("moved")
            shutil.copy2("log", folder)
            shutil.move(shutil.copytree(folder, "tree"), "moved tree")
"""


def test_the_very_first_open_is_patched(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("1")
    code = "with open('log', 'a') as log: log.write('2')"
    options = {"python": "py314", "cwd": m.path}
    assert f"Errno {errno.EPERM}" in jobs.python("-c", code, shim=False, check=False, **options).stderr
    jobs.python("-c", code, **options)
    assert contents(m.backing) == {"log": b"12"}


def test_the_standard_library_reaches_the_patches(mount, jobs):
    m = mount("s3")
    jobs.run(JOB, python="py314", cwd=m.path)
    jobs.run(JOB, python="py314", shim=False)
    assert contents(m.backing) == contents(jobs.cwd) and contents(m.backing)["moved"] == b"123"

"""What the standard library builds on open() leaves the same files as on a disk."""

import pytest

from support.trees import contents

CODE = """
    import csv, dbm.dumb, gzip, io, logging.handlers, multiprocessing, os, pickle, shelve, sys, tarfile, tempfile

    def rotating_log_with_workers():
        log = logging.Logger("job")
        log.addHandler(handler := logging.handlers.RotatingFileHandler("log", backupCount=2))
        with multiprocessing.get_context("fork").Pool(1, lambda: globals().update(log=log)) as pool:
            log.error("parent")
            pool.map(say, ["worker"])
            for row in range(2):
                handler.doRollover()
                log.error(row)
        handler.close()

    def say(text):
        log.error(text)

    def archives():
        for row in "ab":
            with open("rows.gz", "ab") as raw, gzip.GzipFile("", "ab", fileobj=raw, mtime=0) as file:
                file.write(row.encode())
            with tarfile.open("rows.tar", "a") as archive:
                archive.addfile(tarfile.TarInfo(row))
        print(gzip.open("rows.gz").read(), tarfile.open("rows.tar").getnames())

    def records():
        for row in range(2):
            with open("rows.csv", "a+", newline="") as file, open("rows.pickle", "ab") as other:
                file.seek(0)
                csv.writer(file).writerow([row, len(file.readlines())])
                pickle.dump(row, other)
            with shelve.Shelf(dbm.dumb.open("shelf")) as shelf:
                shelf["rows"] = [*shelf.get("rows", []), row]

    def temporary_files():
        for make in tempfile.TemporaryFile, tempfile.NamedTemporaryFile:
            with make(dir=".") as file:
                file.write(b"temporary")
                file.seek(4)
                print(file.read())

    def wrappers():
        with io.TextIOWrapper(open("detached", "a").detach()) as file:
            file.write("detached")
        descriptor = os.open("borrowed", os.O_WRONLY | os.O_CREAT)
        for row in "ab":
            with open(descriptor, "w", closefd=False) as file:
                file.write(row)
        os.close(descriptor)

    def output_by_number():
        os.close(1)
        sys.stdout = open("output", "a")
        os.write(1, b"by number")

    for work in rotating_log_with_workers, archives, records, temporary_files, wrappers, output_by_number:
        work()
"""


@pytest.mark.parametrize("profile", ["s3", "hdfs-defaults", "gcsfuse-defaults", "rclone"])
def test_the_files_are_those_of_a_disk(mount, jobs, profile):
    m = mount(profile)
    on_a_disk = jobs.run(CODE, shim=False)
    assert jobs.run(CODE, cwd=m.path).stdout == on_a_disk.stdout
    assert contents(m.backing) == contents(jobs.cwd)

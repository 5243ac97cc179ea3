"""Closed means published: code that fsshim cannot patch sees what the job has closed."""

import pytest

from support.trees import contents


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
def test_a_native_reader_sees_every_closed_row(mount, jobs, profile):
    code = """
        import pyarrow.json

        for mode in "a", "a+":
            for row in range(20):
                with open(f"{mode}.jsonl", mode) as log:
                    log.write(f'{{"row": {row}}}\\n')
            print(pyarrow.json.read_json(f"{mode}.jsonl")["row"].to_pylist())
    """
    assert jobs.run(code, cwd=mount(profile).path, python="extras").stdout == f"{list(range(20))}\n" * 2


TABLE = b'"x"\n' + b"".join(b"%d\n" % number for number in range(100))


def test_a_native_writer_replaces_closed_rows(mount, jobs):
    m = mount("s3")
    code = """
        import pyarrow, pyarrow.csv

        for row in range(4):
            with open("table.csv", "a") as log:
                log.write(f"old {row}\\n")
        pyarrow.csv.write_csv(pyarrow.table({"x": range(100)}), "table.csv")
    """
    jobs.run(code, cwd=m.path, python="extras")
    assert contents(m.backing) == {"table.csv": TABLE}


def test_pending_rows_are_not_merged_onto_a_file_that_was_replaced(mount, jobs):
    m = mount("sequential")  # Mountpoint lets nobody replace a file that is being written
    (m.backing / "table.csv").write_text("old\n")
    code = """
        import errno
        import pyarrow, pyarrow.csv

        table = pyarrow.table({"x": range(100)})
        log = open("table.csv", "a")
        print("pending", file=log, flush=True)
        pyarrow.csv.write_csv(table, "table.csv")
        try:
            log.close()
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    done = jobs.run(code, cwd=m.path, python="extras", check=False)
    stored = contents(m.backing)
    assert stored.pop("table.csv") == TABLE
    [(conflict, rows)] = stored.items()
    assert conflict.startswith("table.csv.conflict-") and rows.endswith(b"pending\n")
    assert done.stdout == "ESTALE\n"


@pytest.mark.parametrize("profile", ["s3", "hdfs"])
def test_a_child_reads_a_temporary_file_that_is_still_open(mount, jobs, profile):
    code = """
        import os, subprocess, tempfile

        descriptor, name = tempfile.mkstemp(dir=".")
        os.write(descriptor, b"one\\n")
        subprocess.run(["cat", name], check=True)
        os.write(descriptor, b"two\\n")
        os.system(f"cat {name}")
        with tempfile.NamedTemporaryFile("w", dir=".") as file:
            print("three", file=file, flush=True)
            os.waitpid(os.posix_spawnp("cat", ["cat", file.name], os.environ), 0)
    """
    assert jobs.run(code, cwd=mount(profile).path).stdout.split() == ["one", "one", "two", "three"]

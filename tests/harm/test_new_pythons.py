"""What Python 3.12 and later changed."""

import pytest

from support import databases
from support.trees import contents


@pytest.mark.parametrize("python", ["py312", "py313", "py314"])
def test_wal_databases_and_shelves_are_stored(mount, jobs, python):
    m = mount("s3")
    code = """
        import shelve, sqlite3, sys

        for row in 1, 2:
            database = sqlite3.connect("db", autocommit=True) if row == 2 else sqlite3.connect("db")
            database.execute("PRAGMA journal_mode=WAL")
            database.execute("CREATE TABLE IF NOT EXISTS t (x)")
            database.execute("INSERT INTO t VALUES (?)", [row])
            database.commit()
            database.close()
            if sys.version_info >= (3, 13):
                with shelve.open("shelf") as shelf:
                    shelf[str(row)] = row
    """
    jobs.run(code, cwd=m.path, python=python)
    assert databases.rows(m.backing / "db") == [1, 2]
    assert sorted(contents(m.backing)) == (["db"] if python == "py312" else ["db", "shelf"])
    if python != "py312":
        read = "import shelve; print(sorted(shelve.open('shelf').items()))"
        assert jobs.run(read, cwd=m.backing, python=python, shim=False).stdout == "[('1', 1), ('2', 2)]\n"


def test_the_first_open_is_patched_though_io_is_imported_late(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    jobs.python("-c", "with open('log', 'a') as log: log.write('new\\n')", cwd=m.path, python="py314")
    assert contents(m.backing) == {"log": b"old\nnew\n"}

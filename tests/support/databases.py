"""Reading what a job left in an SQLite database."""

import shutil
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path


def rows(path, wait_for=None):
    """Column x of table t, sorted, from a sound main file alone. With `wait_for`, wait until it is that."""
    deadline = time.monotonic() + 60
    while wait_for is not None and time.monotonic() < deadline:
        with suppress(FileNotFoundError, sqlite3.Error):
            if rows(path) == wait_for:
                return wait_for
        time.sleep(0.05)
    with tempfile.TemporaryDirectory() as folder:
        with closing(sqlite3.connect(shutil.copyfile(path, Path(folder) / "copy.db"))) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            found = [x for (x,) in db.execute("SELECT x FROM t ORDER BY x")]
    assert wait_for in (None, found)
    return found

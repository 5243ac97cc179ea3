"""A job that reopens its log for every row, and the rows that reached the mount."""

from support.trees import contents

APPEND = """
    import os, sys
    os.chdir(sys.argv[1])
    def append(row):
        with open("log", "a") as log:
            log.write(f"{row}\\n")
"""
# As if a loop had used up the time for publishing at every close.
SPENT = """
    import fsshim.base.runtime
    fsshim.base.runtime.count_publishing(since=float("-inf"))
"""
# For a job whose kill stands for one that takes its keeper too. The patch fails if the name is gone.
WITHOUT_KEEPER = "import unittest.mock; unittest.mock.patch('fsshim.copies.keeper.ensure_running').start()\n"


def rows(m):
    return contents(m.backing).get("log", b"").decode().split()

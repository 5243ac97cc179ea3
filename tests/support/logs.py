"""A job that reopens its log for every row, and the rows that reached the mount."""

from support.trees import contents

APPEND = """
    import os, sys
    os.chdir(sys.argv[1])
    def append(row):
        with open("log", "a") as log:
            log.write(f"{row}\\n")
"""


def rows(m):
    return contents(m.backing).get("log", b"").decode().split()

"""Runs each line of input, a Python statement, in a child of its own, so that hundreds of runs take seconds.

It prints the child's pid, waits for an empty line, and then prints the child's exit status.
"""

import fcntl  # noqa: F401
import importlib.util
import os
import sys
import traceback
from unittest import mock

import fsshim.cli

# The two earliest releases are known by a package that only they have. The first has no keeper.
if not importlib.util.find_spec("fsshim.fallbacks"):
    import fsshim.calls
    import fsshim.cli.rescue  # noqa: F401

    # A kill here stands for one that takes the keeper too.
    is_second = importlib.util.find_spec("fsshim.staging")
    starter = "fsshim.staging.keeping.man" if is_second else "fsshim.copies.keeper.ensure_running"
    mock.patch(starter, lambda *_, **__: True).start()

for statement in sys.stdin:
    go, ready = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(go, 1)
        try:
            exec(statement)
        except SystemExit as leaving:
            os._exit(leaving.code)
        except BaseException as error:
            traceback.print_exc()
            os._exit(getattr(error, "errno", None) or 255)
        os._exit(0)
    print("pid", child)
    sys.stdin.readline()
    os.write(ready, b"!")
    status = os.waitpid(child, 0)[1]
    print("status", os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status))
    os.close(go)
    os.close(ready)

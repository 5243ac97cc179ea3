"""Switch fsshim on for every Python that has this folder on PYTHONPATH, unless FSSHIM=0.

Any interpreter may meet this file, so it parses on 2.7 and does nothing where fsshim cannot run.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_fsshim():
    # This folder is fsshim/_site when installed, and beside fsshim in a checkout.
    parent = os.path.dirname(_HERE)
    home = os.path.dirname(parent) if os.path.basename(_HERE) == "_site" else parent
    # Only for this import: the folder may hold another Python's packages.
    sys.path.append(home)
    try:
        import fsshim
    except ImportError:
        return
    finally:
        sys.path.pop()
    fsshim._start("sitecustomize")


def _run_hidden_sitecustomize():
    ours = [(index, entry) for index, entry in enumerate(sys.path) if os.path.abspath(entry) == _HERE]
    for _, entry in ours:
        sys.path.remove(entry)
    this_module = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)
        for index, entry in ours:
            sys.path.insert(index, entry)
        # Python 2 empties a module's globals once nothing refers to it.
        sys.modules["_fsshim_sitecustomize"] = this_module


def _say_too_old():
    # Only where it was asked for by name: a whole site may have this folder on its path.
    if "FSSHIM" in os.environ and os.environ.get("FSSHIM_LOG", "").strip().lower() != "quiet" and sys.stderr:
        sys.stderr.write("fsshim: off in Python %d.%d, because it needs 3.8 or later\n" % sys.version_info[:2])


if os.environ.get("FSSHIM", "1").strip().lower() not in ("", "0", "false", "no", "off"):
    if sys.version_info >= (3, 8):
        _start_fsshim()
    else:
        _say_too_old()
_run_hidden_sitecustomize()

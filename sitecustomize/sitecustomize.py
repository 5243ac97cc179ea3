"""Switch fsshim on at interpreter start, unless FSSHIM=0, then run the sitecustomize that this one hides.

It is reached through PYTHONPATH. `fsshim site-install` also puts it in a standard library, as a package: that comes
before a sitecustomize.py in the same folder, which so stays as it is.

Any interpreter may meet this file, so it parses on 2.7 and does nothing where fsshim cannot run.
"""

import os
import sys

# The folder of the site install, in the copies that `fsshim site-install` makes.
_SITE = ""
_HERE = os.path.dirname(os.path.abspath(__file__))
_IN_STANDARD_LIBRARY = "__path__" in globals()


def _site_release():
    """The release that the job loaded, or else the current one. Never the link to it, which an upgrade moves."""
    loaded = os.environ.get("FSSHIM_SITE", "")
    if _IN_STANDARD_LIBRARY and not (loaded + "/").startswith(_SITE + "/"):
        return None
    # Only the name is taken, so that the environment cannot make `python -I` run code from elsewhere.
    release = os.path.join(_SITE, "releases", os.path.basename(loaded))
    try:
        if not os.path.isfile(os.path.join(release, "fsshim", "__init__.py")):
            release = os.path.join(_SITE, os.readlink(os.path.join(_SITE, "current")))
    except OSError:
        return None
    return release if os.path.isdir(release) else None


def _start_from_site():
    release = _site_release()
    if release and release not in sys.path:
        # Last, so that a user's own fsshim wins. The folder holds nothing else.
        sys.path.append(release)
        if _is_wanted() and "fsshim" not in sys.modules:  # or its own .pth file has decided already
            import fsshim

            fsshim._start("sitecustomize")


def _start_from_beside():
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


def _run_hidden_by_path():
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


def _run_hidden_by_package():
    # These are importlib's own, and are loaded already. Importing importlib would slow every start.
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import PathFinder, spec_from_file_location

    library = os.path.dirname(_HERE)
    if os.path.isfile(_HERE + ".py"):
        spec = spec_from_file_location("sitecustomize", _HERE + ".py")
    else:
        later = sys.path[sys.path.index(library) :] if library in sys.path else []
        spec = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != library])
    # The hidden one may in turn look for one that it hides, and find this one again.
    if spec and spec.loader and "_fsshim_hidden_sitecustomize" not in sys.modules:
        module = sys.modules["sitecustomize"] = sys.modules["_fsshim_hidden_sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _is_wanted():
    return os.environ.get("FSSHIM", "1").strip().lower() not in ("", "0", "false", "no", "off")


def _say_too_old():
    # Only where it was asked for by name: a whole site may have this folder on its path.
    is_asked = os.environ.get("FSSHIM", "").strip().lower() in ("1", "true", "yes", "on")
    if is_asked and os.environ.get("FSSHIM_LOG", "").strip().lower() != "quiet" and sys.stderr:
        sys.stderr.write("fsshim: off in Python %d.%d, because it needs 3.8 or later\n" % sys.version_info[:2])


try:
    if sys.version_info < (3, 8):
        _say_too_old()
    elif _SITE:
        _start_from_site()
    elif _is_wanted():
        _start_from_beside()
finally:
    if _IN_STANDARD_LIBRARY:
        _run_hidden_by_package()
    else:
        _run_hidden_by_path()

"""Why a site install has not switched fsshim on in this interpreter, for the doctor."""

from __future__ import annotations

import os
import sys

from ..base.pathnames import dirname, join


def why_off() -> str | None:
    """The cause and its cure, or None if no site install is involved."""
    release = os.environ.get("FSSHIM_SITE") or dirname(dirname(dirname(os.path.abspath(__file__))))
    site = dirname(release) if release.endswith("/current") else dirname(dirname(release))
    hook = join(site, "hook")
    if not os.path.isfile(join(site, "interpreters.json")):
        return None
    if os.environ.get("FSSHIM", "1").strip().lower() in ("", "0", "false", "no", "off"):
        return f"FSSHIM={os.environ['FSSHIM']} switches it off: unset FSSHIM"
    if not os.path.isdir(join(site, "current")):
        return f"the site has switched {site} off: start the job with `fsshim run --`"
    if "FSSHIM_SITE" not in os.environ:
        return "the site's module is not loaded: load it"
    if sys.flags.no_site:
        return "Python was started with -S, which skips the site's hook: leave that out"
    library = dirname(os.__file__)
    hooks = [join(hook, "sitecustomize.py"), join(library, "sitecustomize", "__init__.py")]
    ran = getattr(sys.modules.get("sitecustomize"), "__file__", None)
    if ran and ran not in hooks and (hook in sys.path or os.path.isfile(hooks[1])):
        return f"{ran} hides the site's hook: put {hook} first on PYTHONPATH"
    if sys.flags.ignore_environment:
        return f"{sys.executable} is not one of the site's interpreters, and -E or -I hides PYTHONPATH: leave that out"
    if hook not in sys.path:
        return (
            f"{sys.executable} is not one of the site's interpreters, and PYTHONPATH no longer holds {hook}: "
            "add to it, as in PYTHONPATH=$PYTHONPATH:., instead of replacing it"
        )
    return None

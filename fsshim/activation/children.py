"""Switching fsshim on in a child process."""

from __future__ import annotations

import os
import site

from ..base import settings


def sitecustomize_folder() -> str:
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    installed = os.path.join(package, "_site")
    return installed if os.path.isdir(installed) else os.path.join(os.path.dirname(package), "sitecustomize")


def variables(any_python: bool = False) -> dict[str, str]:
    """Without our .pth file, it takes PYTHONPATH too."""
    switch = "report" if settings.only_reports() else "1"
    folders = [*getattr(site, "getsitepackages", list)(), site.USER_SITE or ""]
    has_hook = any(os.path.isfile(os.path.join(folder, "fsshim.pth")) for folder in folders if folder)
    entries = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if (has_hook and not any_python) or sitecustomize_folder() in entries:
        return {"FSSHIM": switch}
    return {"FSSHIM": switch, "PYTHONPATH": os.pathsep.join([sitecustomize_folder(), *entries])}

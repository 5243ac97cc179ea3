"""When a patch is applied, and how it is undone."""

from __future__ import annotations

import os
import sys

from .. import report, settings
from ..patcher import Patcher, rebind_copies
from .targets import TARGETS, ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Tuple

    Row = Tuple[str, str, str]

_way: str | None = None
_patchers: dict[Row, Patcher] = {}  # by row of TARGETS
_failures: dict[Row, str] = {}  # by row of TARGETS
_variables_before: dict[str, str | None] = {}
_complaints: set[str] = set()


def start(way: str) -> None:
    """Activate without a caller to raise to: a bad value is printed and the default used."""
    try:
        wanted = settings.switch()
    except ValueError as problem:
        _complain(str(problem))
        wanted = None
    if _way is not None or not (way != "FSSHIM" if wanted is None else wanted):
        return
    chosen = settings.read({}, _complain)
    # Children may start in another directory, so relative paths are settled here.
    if chosen.scratch or chosen.assume:
        variables = chosen.as_variables()
        _export({name: variables[name] for name in ("FSSHIM_SCRATCH", "FSSHIM_ASSUME") if variables[name]})
    if way == "fsshim.auto":
        _export(variables_for_children())
    _activate(way, chosen)


def install(keywords: dict[str, Any]) -> None:
    chosen = settings.read(keywords)
    given = {name: value for name, value in chosen.as_variables().items() if name[7:].lower() in keywords}
    _export({**given, **variables_for_children()})
    _activate(_way or "install()", chosen)


def uninstall() -> None:
    global _way
    if _way is not None and os.name == "posix":
        from .. import runtime

        runtime.publish_deferred()
    _way = None
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    while _patchers:
        _patchers.popitem()[1].undo()
    _failures.clear()
    for name, value in _variables_before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _variables_before.clear()
    settings.forget()


def status() -> dict[str, Any]:
    variables = (settings.current() if _way else settings.read({}, _complain)).as_variables()
    variables["FSSHIM_LOCKS"] = settings.without_password(variables["FSSHIM_LOCKS"])
    return {
        "active": _way is not None,
        "activated_by": _way,
        "settings": {name[7:].lower(): value for name, value in variables.items()},
        "patches": {name: _state_of(name) for name in settings.PATCHES},
        "fallbacks": [
            {"mount": mount, "kind": kind, "message": text} for (mount, kind), text in report.fallbacks.items()
        ],
    }


def sitecustomize_folder() -> str:
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    installed = os.path.join(package, "_site")
    return installed if os.path.isdir(installed) else os.path.join(os.path.dirname(package), "sitecustomize")


def variables_for_children(any_python: bool = False) -> dict[str, str]:
    """What switches fsshim on in a child. Without our .pth file, that takes PYTHONPATH too."""
    import site

    folders = [*getattr(site, "getsitepackages", list)(), site.USER_SITE or ""]
    has_hook = any(os.path.isfile(os.path.join(folder, "fsshim.pth")) for folder in folders if folder)
    entries = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if (has_hook and not any_python) or sitecustomize_folder() in entries:
        return {"FSSHIM": "1"}
    return {"FSSHIM": "1", "PYTHONPATH": os.pathsep.join([sitecustomize_folder(), *entries])}


def _activate(way: str, chosen: settings.Settings) -> None:
    global _way
    settings.use(chosen)
    _way = way
    if os.name != "posix":
        return
    from ..filesystem import mounts

    mounts.forget()
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    for row in TARGETS:
        name, target, _ = row
        if name in chosen.disable and row in _patchers:
            _patchers.pop(row).undo()
        if sys.modules.get(target) and row not in _patchers:
            _apply(row, sys.modules[target])
    rebind_copies(list(_patchers.values()))


def _imported(module: Any) -> None:
    for row in TARGETS:
        if row[1] == module.__name__ and _way is not None:
            if row in _patchers:  # the module was imported afresh
                _patchers.pop(row).undo()
            _apply(row, module)


def _apply(row: Row, module: Any) -> None:
    name, target, patch = row
    if name in settings.current().disable or row in _failures:
        return
    patcher = _patchers[row] = Patcher()
    try:
        __import__(f"fsshim.patches.{patch}", fromlist=["apply"]).apply(module, patcher)
    except Exception as error:
        _patchers.pop(row).undo()
        _failures[row] = repr(error)
        report.warn(f"the {name} patch does not fit this {target} and is skipped: {error!r}")


def _state_of(name: str) -> str:
    rows = [row for row in TARGETS if row[0] == name]
    for row in rows:
        if row in _failures:
            return f"skipped: {_failures[row]}"
    if _way is None or name in settings.current().disable:
        return "off"
    return "applied" if _patchers.keys() & rows else "waiting"


def _complain(problem: str) -> None:
    if problem not in _complaints:  # a venv runs a .pth file twice
        _complaints.add(problem)
        report.alarm(problem)


def _export(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        _variables_before.setdefault(name, os.environ.get(name))
        os.environ[name] = value


_watcher = ImportWatcher(_imported)

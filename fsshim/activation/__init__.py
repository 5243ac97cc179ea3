"""When a patch is applied, and how it is undone."""

from __future__ import annotations

import io  # noqa: F401 - Python 3.14 starts without it, and `open` is patched by way of it
import os
import sys

from ..base import report, settings
from .libraries import PATCHED

if os.name == "posix":  # elsewhere nothing is patched
    from ..base import runtime, system
    from ..base.patcher import Patcher, rebind_copies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Tuple

    Row = Tuple[str, str, str]

# (name in FSSHIM_DISABLE, module to wait for, module in fsshim.patches)
_ROWS = [
    (each.name, module, patch) for each in PATCHED for module in each.modules for patch in each.modules[module].split()
]
_WATCHED = {row[1] for row in _ROWS}

_way: str | None = None
_patchers: dict[Row, Patcher] = {}
_failures: dict[Row, str] = {}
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
    chosen = read_settings({}, _complain)
    # Children may start in another directory, so relative paths are settled here.
    if chosen.scratch or chosen.assume:
        variables = chosen.as_variables()
        _export({name: variables[name] for name in ("FSSHIM_SCRATCH", "FSSHIM_ASSUME") if variables[name]})
    if way == "fsshim.auto":
        _export(variables_for_children())
    _activate(way, chosen)


def install(keywords: dict[str, Any]) -> None:
    chosen = read_settings(keywords)
    given = {name: value for name, value in chosen.as_variables().items() if name[7:].lower() in keywords}
    _export({**given, **variables_for_children()})
    _activate(_way or "install()", chosen)


def uninstall() -> None:
    global _way
    if _way is not None and os.name == "posix":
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
    variables = (settings.current() if _way else read_settings({}, _complain)).as_variables()
    variables["FSSHIM_LOCKS"] = settings.without_password(variables["FSSHIM_LOCKS"])
    return {
        "active": _way is not None,
        "activated_by": _way,
        "settings": {name[7:].lower(): value for name, value in variables.items()},
        "patches": {name: _state_of(name) for name in _names()},
        "fallbacks": [
            {"mount": mount, "kind": kind, "message": text} for (mount, kind), text in report.fallbacks.items()
        ],
    }


def read_settings(keywords: dict[str, Any], complain: Callable[[str], None] | None = None) -> settings.Settings:
    return settings.read(keywords, complain, _names())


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
    if os.name == "posix":
        _apply_all(chosen)
    _way = way  # last, so that a start that was interrupted can be made again


def _apply_all(chosen: settings.Settings) -> None:
    from ..filesystem import mounts

    mounts.forget()
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    for row in _ROWS:
        name, target, _ = row
        if name in chosen.disable and row in _patchers:
            _patchers.pop(row).undo()
        if sys.modules.get(target) and row not in _patchers:
            _apply(row, sys.modules[target])
    rebind_copies(list(_patchers.values()))


def _imported(module: ModuleType) -> None:
    for row in _ROWS:
        if row[1] == module.__name__ and _watcher in sys.meta_path and not sys.is_finalizing():
            if row in _patchers:  # the module was imported afresh
                _patchers.pop(row).undo()
            _apply(row, module)


def _apply(row: Row, module: ModuleType) -> None:
    name, target, patch = row
    if name in settings.current().disable or row in _failures:
        return
    patcher = _patchers[row] = Patcher()
    patch = f"fsshim.patches.{patch}"
    try:
        # `load` declines inside another load, which is keeping forks away already.
        (runtime.load(patch) or __import__(patch, fromlist=["apply"])).apply(module, patcher)
    except BaseException as error:
        _patchers.pop(row).undo()
        if not _is_misfit(error):
            raise
        if not any(failed[0] == name for failed in _failures):
            report.warn(f"the {name} patch does not fit this {target} and is skipped: {error!r}")
        _failures[row] = repr(error)


def _is_misfit(error: BaseException) -> bool:
    """Whether our code met something that it did not expect. Other errors come from the job's signal handlers."""
    if isinstance(error, OSError):
        return error.errno is not None
    return isinstance(error, (AttributeError, ImportError, LookupError, SyntaxError, TypeError, ValueError))


def _names() -> list[str]:
    return [library.name for library in PATCHED]


def hint_at_exit() -> None:
    if _way and hasattr(sys, "last_value"):  # where the interpreter leaves an error that nothing caught
        try:
            runtime.load("fsshim.activation.hint").suggest_native()
        except Exception as error:  # no data is at stake, so the job's status must stand
            report.debug(f"no hint: {error!r}")


def _state_of(name: str) -> str:
    rows = [row for row in _ROWS if row[0] == name]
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


class _ImportWatcher:
    """A finder that leaves the finding to the others, and patches a module once it has been executed."""

    def __init__(self) -> None:
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        search = (system.thread_id(), name)
        if search in self._searching:  # another import hook is asking every finder, as this one does
            return None
        self._searching.add(search)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(search)


class _NotifyingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # The module sees only its real loader, which importlib.resources and others inspect.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _imported(module)


_watcher = _ImportWatcher()

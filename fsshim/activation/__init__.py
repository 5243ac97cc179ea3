"""When a patch is applied, and how it is undone."""

from __future__ import annotations

import io  # noqa: F401 - Python 3.14 starts without it, and `open` is patched by way of it
import os
import sys

from ..base import report, settings
from .libraries import PATCHED, REPORTING

if os.name == "posix":  # elsewhere nothing is patched
    from ..base import late, runtime, system
    from ..base.patcher import Patcher, rebind_copies
    from ..filesystem import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Tuple

    from . import hint as _hint

    Row = Tuple[str, str, str]
elif os.name == "posix":
    # Under another name, since importing the module sets `hint` here.
    _hint = late.Module("fsshim.activation.hint")

# (name in FSSHIM_DISABLE, module to wait for, module in fsshim.patches)
_ROWS = [
    (each.name, module, patch) for each in PATCHED for module in each.modules for patch in each.modules[module].split()
]
_WATCHED = {row[1] for row in _ROWS}
# What has been said of bad settings, so that no child says it again.
_COMPLAINTS = "FSSHIM_COMPLAINTS"
_PATHS = ("scratch", "assume", "mounts", "skip_mounts", "log_dir")


class _State:
    def __init__(self) -> None:
        self.way: str | None = None
        self.only_reports = False
        # One of fsshim's own commands, whose status is not a job's failure.
        self.is_command = False
        self.patchers: dict[Row, Patcher] = {}
        self.failures: dict[Row, str] = {}
        self.variables_before: dict[str, str | None] = {}


_state = _State()


def start(way: str) -> None:
    """Activate without a caller to raise to: a bad value is printed and the default used."""
    wanted = _switch()
    if _state.way is not None or not (way != "FSSHIM" if wanted is None else wanted):
        return
    chosen = settings_for_job()
    if way == "fsshim.auto":
        from . import children

        _export(children.variables())
    _activate(way, chosen)


def settings_for_job() -> settings.Settings:
    """A bad value never stops a job. Children may start in another directory, so relative paths are settled here."""
    _switch()
    chosen = read_settings({}, _complain)
    names = [f"FSSHIM_{name.upper()}" for name in _PATHS if getattr(chosen, name)]
    if names:
        _export({name: value for name, value in chosen.as_variables().items() if name in names})
    return chosen


def use_settings(chosen: settings.Settings, is_job: bool = True) -> None:
    settings.use(chosen)
    report.state.log = None
    if os.name == "posix":
        mounts.forget()
        if chosen.log_dir:
            from . import log

            _export({log.OWN_JOB: log.job()})
            report.state.log = log.Log(chosen.log_dir, is_job)


def start_command(chosen: settings.Settings, is_job: bool) -> None:
    _state.is_command = True
    use_settings(chosen, is_job)


def install(keywords: dict[str, Any]) -> None:
    from . import children

    chosen = read_settings(keywords)
    if _state.only_reports:  # a job that asks for the cures gets them
        uninstall()
    given = {name: value for name, value in chosen.as_variables().items() if name[7:].lower() in keywords}
    _export({**given, **children.variables(), "FSSHIM": "1"})
    _activate(_state.way or "install()", chosen)


def uninstall() -> None:
    if _state.way is not None and os.name == "posix":
        runtime.publish_deferred()
    _state.way, _state.only_reports, report.state.log = None, False, None
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    while _state.patchers:
        _state.patchers.popitem()[1].undo()
    _state.failures.clear()
    while _state.variables_before:
        name, value = _state.variables_before.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    settings.forget()


def status() -> dict[str, Any]:
    variables = (settings.current() if _state.way else read_settings({}, _complain)).as_variables()
    variables["FSSHIM_LOCKS"] = settings.without_password(variables["FSSHIM_LOCKS"])
    return {
        "active": _state.way is not None,
        "reporting": _state.only_reports,
        "activated_by": _state.way,
        "settings": {name[7:].lower(): value for name, value in variables.items()},
        "patches": {name: _state_of(name) for name in _names()},
        "fallbacks": [
            {"mount": mount, "kind": kind, "message": text} for (mount, kind), text in report.state.said.items()
        ],
    }


def read_settings(keywords: dict[str, Any], complain: Callable[[str], None] | None = None) -> settings.Settings:
    return settings.read(keywords, complain, _names())


def _activate(way: str, chosen: settings.Settings) -> None:
    use_settings(chosen)
    _state.only_reports = settings.only_reports()
    if os.name == "posix":
        _apply_all(chosen)
    _state.way = way  # last, so that a start that was interrupted can be made again


def _apply_all(chosen: settings.Settings) -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    for row in _ROWS:
        name, target, _ = row
        if name in chosen.disable and row in _state.patchers:
            _state.patchers.pop(row).undo()
        if sys.modules.get(target) and row not in _state.patchers:
            _apply(row, sys.modules[target])
    rebind_copies(list(_state.patchers.values()))


def _imported(module: ModuleType) -> None:
    for row in _ROWS:
        if row[1] == module.__name__ and _watcher in sys.meta_path and not sys.is_finalizing():
            if row in _state.patchers:  # the module was imported afresh
                _state.patchers.pop(row).undo()
            _apply(row, module)


def _apply(row: Row, module: ModuleType) -> None:
    name, target, patch = row
    patch = REPORTING.get(patch, "") if _state.only_reports else patch
    if not patch or name in settings.current().disable or row in _state.failures:
        return
    patcher = _state.patchers[row] = Patcher()
    patch = f"fsshim.patches.{patch}"
    try:
        if not late.load(late.Module(patch)):  # inside another load, which is keeping forks away already
            __import__(patch)
        sys.modules[patch].apply(module, patcher)
    except BaseException as error:
        _state.patchers.pop(row).undo()
        if not _is_misfit(error):
            raise
        if not any(failed[0] == name for failed in _state.failures):
            report.warn(f"the {name} patch does not fit this {target} and is skipped: {error!r}")
        _state.failures[row] = repr(error)


def _is_misfit(error: BaseException) -> bool:
    """Whether our code met something that it did not expect. Other errors come from the job's signal handlers."""
    if isinstance(error, OSError):
        return error.errno is not None
    return isinstance(error, (AttributeError, ImportError, LookupError, SyntaxError, TypeError, ValueError))


def _names() -> list[str]:
    return [library.name for library in PATCHED]


def hint_at_exit() -> None:
    """If the job is failing, tell the site's log, and suggest `--native` where that may be the cure."""
    heard = getattr(sys.modules.get("fsshim.patches.endings"), "heard", None)
    error, call = _uncaught_error(), heard.exit if heard and heard.exit and heard.exit.was_final() else None
    if _state.way and not _state.is_command and (isinstance(error, Exception) or call):
        try:
            if report.state.log:
                report.state.log.job_failed(bool(runtime.process.children_started or heard and heard.failed_children))
            if (settings.current().assume or not all(m.local for m in mounts.table().values())) and late.load(_hint):
                _hint.after_python(None if call else error, call)
        except Exception as problem:  # no data is at stake, so the job's status must stand
            report.debug(f"no hint: {problem!r}")


def _uncaught_error() -> BaseException | None:
    """Shells and test runners also leave the last error that they caught in `sys`."""
    traceback = getattr(sys, "last_traceback", None)
    is_main = traceback is not None and traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return sys.last_value if is_main and not hasattr(sys, "ps1") else None


def _state_of(name: str) -> str:
    rows = [row for row in _ROWS if row[0] == name]
    for row in rows:
        if row in _state.failures:
            return f"skipped: {_state.failures[row]}"
    if _state.way is None or name in settings.current().disable:
        return "off"
    return "applied" if _state.patchers.keys() & rows else "waiting"


def _switch() -> bool | None:
    try:
        return settings.switch()
    except ValueError as problem:
        _complain(str(problem))
        return None


def _complain(problem: str) -> None:
    said = os.environ.get(_COMPLAINTS, "")
    if problem not in said:
        _export({_COMPLAINTS: f"{said} {problem}".strip()})
        report.alarm(problem)


def _export(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        _state.variables_before.setdefault(name, os.environ.get(name))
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

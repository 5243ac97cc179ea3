"""The line that suggests `fsshim run --native` at the end of a job that has failed."""

from __future__ import annotations

import os
import sys
from typing import Any, Iterable, Iterator, NamedTuple

from ..base import late, refusals, report, runtime, settings, system
from ..base.capabilities import CAPABILITIES
from ..base.errors import attempt, ignoring
from ..base.pathnames import basename, dirname, join
from ..filesystem import mounts, supervision
from ..patches import endings
from . import native_code, traces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..filesystem import probe, scratch
else:
    probe, scratch = late.Module("fsshim.filesystem.probe"), late.Module("fsshim.filesystem.scratch")

_MOST_NAMED = 3
_SAID = "hints"


class Suspect(NamedTuple):
    """Native code that may be why the job failed."""

    name: str
    # What the failure itself names, and what the job may merely have had at hand.
    named: Iterable[str]
    at_hand: Iterable[str]
    # Whether the error has the words of a mount's refusal.
    was_refused: bool = False


def after_python(error: BaseException | None, call: endings.ExitCall | None) -> None:
    """This process is ending with an error that nothing caught, or by a call of sys.exit."""
    suspects = [_suspect_command(*command) for command in endings.heard.failed_children]
    text = traces.text_of(error) if error else call.text if call else ""
    kind = type(error) if error else call and call.error_type
    was_refused = refusals.is_refusal(text)
    # An error of Python's own with other words, such as KeyError, is the job's own fault.
    if was_refused or not kind or kind.__module__.partition(".")[0] not in ("builtins", "subprocess"):
        if name := _native_library(error):
            values = [*sys.argv[1:], *traces.values_of(error, [code for code, *_ in call.callers] if call else [])]
            suspects.insert(0 if was_refused else len(suspects), Suspect(name, [text], values, was_refused))
    _suggest(suspects)
    # `fsshim run` and a parent know less of this failure than we did, so they are to add nothing.
    if any(traces.paths_in(sys.argv[1:])) or "fsshim.calls" in sys.modules:
        _mark_as_judged()


def after_command(command: list[str]) -> None:
    """`fsshim run` has seen it fail. No data is at stake here, so its status must stand."""
    with ignoring():
        _suggest([_suspect_command(command, None, None)])


def _suggest(suspects: list[Suspect]) -> None:
    if os.environ.get("FSSHIM_NATIVE") or supervision.is_supervised() or (report.is_quiet() and not report.state.log):
        return
    for suspect in suspects:
        for path, may_probe in _places_used(suspect):
            if not late.load(probe) or _was_judged():
                return
            lacks = [name for name in native_code.NEEDS if probe.known(path, name) is False]
            if may_probe and not settings.only_reports():
                lacks = probe.missing(path, *native_code.NEEDS)
            if lacks or (suspect.was_refused and settings.only_reports()):
                return _say(suspect.name, path, lacks)


def _say(name: str, path: str, lacks: list[str]) -> None:
    named = [CAPABILITIES[each] for each in lacks if each != "replace" or "rename" not in lacks]
    what, more = ", ".join(named[:_MOST_NAMED]), " and more" * (len(named) > _MOST_NAMED)
    text = (
        f"{f'does not support {what}{more}' if lacks else 'refused a call'}, and no patch reaches {name}; "
        f"if that is why the job failed, start it with `{native_code.command(lacks)} -- COMMAND`"
    )
    report.warn(f"{mounts.label(path)} {text}")
    report.record(report.FAILED, mounts.label(path), "native", text, library=name)
    _mark_as_judged()


def _places_used(suspect: Suspect) -> Iterator[tuple[str, bool]]:
    """A real path on each mount that was used, and whether it may be probed: a job that only read writes nothing."""
    seen = set()
    for texts, is_named in ((suspect.named, True), (suspect.at_hand, False)):
        for path in traces.paths_in(texts):
            found, exists = _nearest(path)
            if found and found.mount.point not in seen:
                was_written = suspect.was_refused or traces.was_written(found, _started(), deeply=exists)
                if was_written or is_named:
                    seen.add(found.mount.point)
                    yield join(found, "file") if mounts.is_folder(found) else found, was_written


def _nearest(path: str) -> tuple[mounts.Place | None, bool]:
    nearest = path
    while nearest != "/" and not system.access(nearest, os.F_OK):
        nearest = dirname(nearest)
    return mounts.locate(nearest, for_locks=True), nearest == path


def _suspect_command(command: Any, folder: Any, environment: Any) -> Suspect:
    words = [os.fsdecode(word) for word in (command if isinstance(command, (list, tuple)) else [command])]
    given = os.environ if environment is None else environment
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    folder = join(attempt(system.getcwd) or "/", os.fsdecode(folder or "."))
    # The program's own file is only read, so it says nothing of the mount.
    arguments = words[1:] if len(words) > 1 else [words[0].partition(" ")[2]]
    scripts = [traces.script_in(join(folder, word)) for word in words]
    named = [*(traces.expand(word, variables, folder) for word in arguments), *traces.settings_of(words, variables)]
    at_hand = [
        *(traces.expand(script, variables, folder) for script in scripts if script),
        *traces.settings_of(scripts, variables),
        *traces.caches_of(words[0], variables),
        folder,
    ]
    program = basename(words[0].partition(" ")[0] if len(words) == 1 else words[0])
    return Suspect("native code" if program.startswith("python") else program, named, at_hand)


def _native_library(error: BaseException | None) -> str | None:
    """The package that the error came through, if any code is loaded that no patch reaches."""
    packages = [name for name in traces.packages_of(error) if name not in native_code.SERVED_PACKAGES]
    known = [each.name for each in native_code.UNPATCHED if sys.modules.keys() & each.modules.keys()]
    is_from_worker = type(error and error.__cause__).__name__.endswith("RemoteTraceback")
    if not known and not is_from_worker and not native_code.is_loaded():
        return None
    return next(iter(packages + known), "native code")


def _started() -> float:
    return system.wall_time() - (system.now() - runtime.process.started_at)


def _mark() -> str | None:
    """A file in scratch for this standard error, whose time says when a failure was last judged there."""
    found = attempt(system.fstat, 2)
    return found and late.load(scratch) and join(scratch.folder(_SAID), f"{found.st_dev}-{found.st_ino}") or None


def _was_judged() -> bool:
    with ignoring():
        return (path := _mark()) is not None and system.stat(path).st_mtime >= _started()
    return False


def _mark_as_judged() -> None:
    with ignoring():
        if path := _mark():
            for name in system.listdir(dirname(path)):
                if system.stat(join(dirname(path), name)).st_mtime < system.wall_time() - 3600:
                    system.unlink(join(dirname(path), name))
            system.close(system.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))

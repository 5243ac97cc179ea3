"""Which mounts a job that has failed was using. Native code and child programs say nothing, so it goes by traces."""

from __future__ import annotations

import os
import re
import sys
from stat import S_ISDIR, S_ISREG
from types import CodeType
from typing import Any, Iterable, Iterator, Mapping

from ..base import system
from ..base.errors import attempt
from ..base.pathnames import basename, join
from ..filesystem import mount_table, mounts

_LONGEST_TEXT = 1 << 16
_MOST_FILES, _DEEPEST = 200, 3
# What ends a path in a message or in a shell's text.
_END = r"\s\"'`,;:|&<>()="


def text_of(error: BaseException) -> str:
    """With its causes."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return " ".join(map(str, chain))


def packages_of(error: BaseException | None) -> list[str]:
    """The installed packages that it passed through, the innermost first."""
    spaces = [frame.f_globals for frame in reversed(list(_frames_of(error)))]
    return [space["__name__"].partition(".")[0] for space in spaces if "-packages/" in str(space.get("__file__"))]


def values_of(error: BaseException | None, code: list[CodeType]) -> Iterator[str]:
    """Every name that this process had at hand, the likeliest first."""
    values: list[Any] = []
    for frame in _frames_of(error):
        values += [*frame.f_locals.values(), *frame.f_code.co_consts]
    values += [constant for each in code for constant in each.co_consts]
    values += getattr(sys.modules.get("__main__"), "__dict__", {}).values()
    descriptors = [int(name) for name in attempt(system.listdir, "/proc/self/fd") or ()]
    values += [attempt(mounts.descriptor_path, descriptor) for descriptor in descriptors if descriptor > 2]
    values += [real for _, real in list(mounts.folders.values())]
    for value in values:
        if type(value) is str or type(value).__name__.endswith("PosixPath"):
            yield str(value)
    yield attempt(system.getcwd) or "/"


def _frames_of(error: BaseException | None) -> Iterator[Any]:
    traceback = error.__traceback__ if error else None
    while traceback:
        yield traceback.tb_frame
        traceback = traceback.tb_next


def paths_in(texts: Iterable[str]) -> Iterator[str]:
    """The paths on doubtful mounts that the texts are or contain. Finding them asks no mount."""
    table, seen = mount_table.current(), set()
    points = [re.escape(mount.point) for mount in table.mounts.values() if not mount.local]
    # A mount point may hold the characters that end other paths.
    pattern = re.compile(rf"(?:{'|'.join([*points, '/'])})[^{_END}]*")
    for text in texts:
        if len(text) < _LONGEST_TEXT and "\0" not in text:
            for name in [text] * text.startswith("/") + pattern.findall(text.replace("file://", " ")):
                path = table.resolve(name, on_disks_only=True)
                if path not in seen and (not table.holder(path).local or mounts.assumptions(path)):
                    seen.add(path)
                    yield path


def expand(text: str, variables: Mapping[str, str], folder: str) -> str:
    """As a shell would. A word that is a link to a mount, or a path below one, becomes absolute."""
    text = re.sub(r"\$\{?(\w+)\}?", lambda found: variables.get(found[1], ""), text)
    is_relative = not text.startswith("/") and "\0" not in text and mounts.mount_of(folder).local
    return join(folder, text) if is_relative and not re.search(f"[{_END}]", text) else text


def script_in(path: str) -> str:
    """The text of a shell script or a Python script on a local disk."""
    if "\0" in path or not mounts.mount_of(mount_table.current().resolve(path, on_disks_only=True)).is_disk:
        return ""
    found = attempt(system.stat, path)
    is_small = found and S_ISREG(found.st_mode) and 0 < found.st_size < _LONGEST_TEXT
    text = os.fsdecode(is_small and attempt(mounts.read_file, path) or b"")
    return text if path.endswith((".sh", ".py")) or re.match(r"#!.*sh\b", text) else ""


def settings_of(texts: list[str], variables: Mapping[str, str]) -> list[str]:
    """The values of the variables that are named after a program in the texts, as UV_CACHE_DIR is."""
    words = {basename(word).upper() for text in texts for word in text.split() if not word.startswith("-")}
    return [value for name, value in variables.items() if "_" in name and name.partition("_")[0] in words]


def caches_of(program: str, variables: Mapping[str, str]) -> list[str]:
    folder = variables.get("XDG_CACHE_HOME") or join(variables.get("HOME", "/"), ".cache")
    return [join(folder, basename(program.partition(" ")[0])), variables.get("VIRTUAL_ENV", "")]


def was_written(path: str, since: float, deeply: bool) -> bool:
    """Whether it has changed, or a file a little below it. The job's own output does not count."""
    output = {found[1:3] for found in (attempt(system.fstat, 1), attempt(system.fstat, 2)) if found}
    waiting = [(path, 0 if deeply else _DEEPEST)]
    for name, depth in waiting:
        found = attempt(system.lstat, name)
        # Some stores keep whole seconds.
        if found and found[1:3] not in output and found.st_mtime >= (since if found.st_mtime % 1 else since // 1):
            return True
        if found and S_ISDIR(found.st_mode) and depth < _DEEPEST and len(waiting) < _MOST_FILES:
            names = (attempt(system.listdir, name) or [])[: _MOST_FILES - len(waiting)]
            waiting += [(join(name, each), depth + 1) for each in names]
    return False

"""What /proc says about the job's processes. Default container profiles withhold pidfd_getfd and kcmp, but not this."""

from __future__ import annotations

from ..base import system
from ..base.errors import attempt
from ..filesystem import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator


def fields(path: str) -> dict[str, list[str]]:
    """The words of each `name: value` line. There are none if the process or the descriptor has gone."""
    found: dict[str, list[str]] = {}
    for line in (attempt(mounts.read_file, path) or b"").decode("latin-1").split("\n")[:-1]:
        name, _, value = line.partition(":")
        found.setdefault(name, []).extend(value.split())
    return found


def descriptors(process: int) -> list[int]:
    return sorted(map(int, attempt(system.listdir, f"/proc/{process}/fd") or ()))


def link(process: int, number: int) -> str | None:
    return attempt(system.readlink, f"/proc/{process}/fd/{number}")


def parent(process: int) -> int:
    return int(fields(f"/proc/{process}/status").get("PPid", ["0"])[0])


def lineage(process: int) -> list[int]:
    """A supervised process and its supervised ancestors, parents first."""
    found: list[int] = []
    while process and process != system.getpid():
        found.insert(0, process)
        process = parent(process)
    return found


def everybody() -> set[int]:
    return {int(name) for name in system.listdir("/proc") if name.isdigit()}


def descendants_among(some: set[int]) -> list[int]:
    """Parents first."""
    lines = sorted(filter(None, map(lineage, some)), key=len)
    return [line[-1] for line in lines if parent(line[0]) == system.getpid()]


def descendants() -> Iterator[int]:
    """Parents first, so that a child which is forked meanwhile is found too."""
    own = system.getpid()
    if not system.access(f"/proc/{own}/task/{own}/children", system.F_OK):  # this kernel does not list them
        yield from descendants_among(everybody())
        return
    family = [own]
    for process in family:
        if process != own:
            yield process
        family += children(process)


def children(process: int) -> list[int]:
    threads = attempt(system.listdir, f"/proc/{process}/task") or ()
    lists = (attempt(mounts.read_file, f"/proc/{process}/task/{thread}/children") or b"" for thread in threads)
    return [int(child) for listed in lists for child in listed.split()]


def has_news(process: int, child: int) -> bool:
    """Whether a wait for this child, or for any if it is not positive, may return at once."""
    awaited = [each for each in children(process) if child <= 0 or each == child]
    return not awaited or any(fields(f"/proc/{each}/status").get("State", "Z")[0] in "ZTt" for each in awaited)


def reap() -> dict[int, int]:
    """The status of each child that has ended, by its id. That of a death by signal is the negated number."""
    ended = {}
    while (found := attempt(system.waitpid, -1, system.WNOHANG)) and found[0]:
        ended[found[0]] = -system.WTERMSIG(found[1]) if system.WIFSIGNALED(found[1]) else system.WEXITSTATUS(found[1])
    return ended

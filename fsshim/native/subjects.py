"""What a trapped call is about. Each function raises LeftToKernel if that is none of the supervisor's business."""

from __future__ import annotations

from ..base import report
from ..base.pathnames import basename
from ..copies import attaching
from ..copies.copy import Copy
from ..filesystem import hidden, mounts, versions
from . import closing, stream_ends
from .caller import Call, LeftToKernel


def path(call: Call, folder: int, address: int, follow: bool = True) -> str:
    name = call.path(folder, address)
    target = _admit(call, mounts.locate(name, follow=follow))
    if name.endswith("/") and not mounts.is_folder(target) and versions.version_of(target):
        raise LeftToKernel
    return target


def entry(call: Call, folder: int, address: int) -> str:
    """A name that is about to be made, moved or deleted. One that ends in a dot has rules of its own."""
    target = path(call, folder, address, follow=False)
    if basename(call.texts[address].rstrip("/")) in (".", ".."):
        raise LeftToKernel
    catch_up()
    return target


def catch_up() -> None:
    """Wait for the files that were closed unseen."""
    stream_ends.catch_up()
    closing.catch_up()


def descriptor(call: Call, number: int, for_locks: bool = False) -> tuple[str | None, Copy | None]:
    """Its real path, which a deleted copy no longer has, and its copy if it is on one."""
    name = call.name_of(number)
    staged = attaching.target_of(name)
    if not staged:
        return _admit(call, mounts.locate(name, follow=False, for_locks=for_locks)), None
    _admit(call, name)
    if "OFDLCK" not in call.about(number).get("lock", ()):  # with no pin, a library's patch has opened it by name
        raise LeftToKernel
    return staged[1], staged[0]


def _admit(call: Call, target: str | None) -> str:
    if not target or any(map(hidden.is_hidden, target.split("/"))):
        raise LeftToKernel
    if not call.is_like_us():
        remark = "is used by a process with another user, root or mounts, whose calls stay native"
        report.notice(mounts.label(target), "strangers", remark)
        raise LeftToKernel
    return target

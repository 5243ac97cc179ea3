"""Whether this kernel and container allow the supervisor, and whether this host has any use for it."""

from __future__ import annotations

import errno
import os
import sys

from ..base import late, settings, system
from ..base.errors import attempt
from ..filesystem import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, NoReturn

    from ..filesystem import kinds
else:
    kinds = late.Module("fsshim.filesystem.kinds")

_OLDEST_KERNEL = (5, 9)


def obstacle() -> str | None:
    """Why `fsshim run --native` cannot work here, or None if it can. It finds out by trying, in a child."""
    reason = lack_of_support()
    if reason:
        return reason
    try:
        child, listener = start(lambda: system.execv("/", ["/"]))  # the trapped call waits until the child is killed
    except OSError as error:
        return explanation(error)
    system.kill(child, 9)
    attempt(system.waitpid, child, 0)
    system.close(listener)
    return None


def lack_of_support() -> str | None:
    """What can be told without trying."""
    if sys.platform != "linux":
        return "it needs Linux"
    from . import seccomp

    uname = os.uname()
    if uname.machine not in seccomp.MACHINES or sys.maxsize < 2**32:
        return f"it needs a 64-bit Python on x86-64 or aarch64, and this is {uname.machine}"
    if tuple(map(int, uname.release.replace("-", ".").split(".")[:2])) < _OLDEST_KERNEL:
        return f"it needs Linux 5.9 or later, and this is {uname.release} (gVisor calls itself 4.4)"
    if attempt(os.readlink, "/proc/self") != str(os.getpid()):
        return "it needs /proc to be mounted, and to show this container's processes"
    return None


def start(body: Callable[[], NoReturn]) -> tuple[int, int]:
    """Fork a child under the filter that this host needs. Return its id and the listener."""
    from . import seccomp

    has_vanishing_folders = any("mountpoint-s3" in f"{mount.type} {mount.source}" for mount in mounts.table().values())
    return seccomp.start_child(body, has_cluster_without_locks(), sees_getcwd=has_vanishing_folders)


def explanation(error: OSError) -> str:
    """Of an error from `start`."""
    if error.errno == errno.EBUSY:
        return "another supervisor already listens to this process's system calls, and there can be only one"
    if error.errno in (errno.EPERM, errno.EACCES):
        return (
            "this process may not filter its own children and read their memory "
            "(a seccomp profile must allow seccomp and process_vm_readv, and kernel.yama.ptrace_scope must be 0 or 1)"
        )
    return f"this kernel or sandbox lacks seccomp listeners ({error.strerror})"


def is_needed() -> bool:
    """Whether any mount may lack anything. An automounter's point stands for the mounts that it may bring."""
    if settings.current().assume or not mounts.table():
        return True
    if any(not mount.complete and mount.point != "/proc/sys/fs/binfmt_misc" for mount in mounts.table().values()):
        return True
    return has_cluster_without_locks()


def has_cluster_without_locks() -> bool:
    """Python's patches take such a mount for an ordinary one, yet the supervisor has to know of its opens."""
    clusters = [mount for mount in mounts.table().values() if mount.complete and not mount.local]
    if not clusters or not late.load(kinds):
        return False
    reaches = {reach for kind in map(kinds.kind_of, clusters) for reach in (kind.flock, kind.fcntl)}
    return reaches != {kinds.CLUSTER} or settings.current().locks != "auto"

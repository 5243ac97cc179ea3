"""The process that serves one modelled mount, until its control channel closes. `mounts.py` starts it."""

import os
import resource
import sys
from multiprocessing.connection import Connection

from support import lowlevel
from support.monitor import Monitor
from support.quirks import filesystem_for


def mount_options(profile):
    wanted = {
        "fsname=" + profile.fsname.replace("\\", "\\\\").replace(",", "\\,"): True,
        f"subtype={profile.subtype}": profile.subtype,
        "ro": profile.read_only,
        "default_permissions": profile.permissions,
        # Lets a job drop root and still use the mount; only with modes checked, since root serves it.
        "allow_other": profile.permissions and os.geteuid() == 0,
    }
    return [option for option, on in wanted.items() if on]


def serve(channel):
    profile, backing, point = channel.recv()
    os.umask(0)  # the kernel has applied the caller's
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    monitor = Monitor()
    filesystem = filesystem_for(profile)(profile, backing, monitor)
    session = lowlevel.Session(filesystem.handlers(), filesystem.on_request, point, mount_options(profile))
    try:
        while True:
            method, *arguments = channel.recv()
            channel.send(getattr(monitor, method)(*arguments))
    except (EOFError, ConnectionError):
        pass
    finally:
        session.unmount()
    os._exit(0)  # at once: workers may be stuck on purpose


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

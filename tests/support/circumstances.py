"""Ways to put a job in an awkward position: another user, a small scratch disk, publishing that falls behind."""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support import Unavailable
from support.jobs import Jobs
from support.mounts import mounted

NOBODY = 65534

# Prefixes. The first leaves a job the owner of the tests' files, but with no privilege to override their modes.
AS_A_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
SMALL_SCRATCH = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c"]
SMALL_SCRATCH += ['mount -t tmpfs -o size=4m tmpfs "$FSSHIM_SCRATCH" && exec "$@"', "sh"]
IN_A_CONTAINER = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--pid", "--fork", "--mount-proc"]

ALLOWANCE_SECONDS = 5


def require_root():
    if os.geteuid():
        raise Unavailable("only root can act as a second user")


@contextmanager
def open_to_all(profile):
    """A mount and Jobs that other users can reach, which pytest's folders do not allow."""
    require_root()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        with mounted(profile, folder / "backing", folder / "mount", permissions=True) as m:
            with Jobs(folder / "jobs") as jobs:
                m.backing.chmod(0o777)
                jobs.scratch.chmod(0o1777)
                yield m, jobs


def use_up_allowance(m, job):
    """Send a waiting job a line, and make its next publish so slow that later ones are deferred."""
    with m.pause(kinds="write") as pause:
        job.send()
        pause.wait()
        time.sleep(ALLOWANCE_SECONDS + 2)

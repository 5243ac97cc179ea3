"""Runs a command in a gVisor sandbox with no network, as a container platform would.

Usage: enter_gvisor.py BUNDLE VOLUME... -- COMMAND... The root is this machine's, and scratch is in memory.
"""

import json
import os
import sys

bundle, *volumes = sys.argv[1 : sys.argv.index("--")]
mounts = [{"type": "bind", "source": volume, "destination": volume} for volume in volumes]
mounts += [{"type": "tmpfs", "source": "tmpfs", "destination": os.environ["FSSHIM_SCRATCH"]}]
process = {
    "args": sys.argv[sys.argv.index("--") + 1 :],
    "cwd": os.getcwd(),
    "env": [f"{name}={value}" for name, value in os.environ.items()],
}
with open(f"{bundle}/config.json", "w") as file:
    json.dump({"ociVersion": "1.0.0", "root": {"path": "/"}, "mounts": mounts, "process": process}, file)
options = ["--network=none", "--ignore-cgroups", f"--root={bundle}/state"]
os.execvp("runsc", ["runsc", *options, "run", f"--bundle={bundle}", f"fsshim-test-{os.getpid()}"])

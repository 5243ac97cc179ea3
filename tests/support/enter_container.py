"""Runs a command under runc as a pod would: the first process, with no capability and a default seccomp profile.

Usage: enter_container.py USER COMMAND...
It sees this machine's folders, and keeps the environment and the working folder.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROFILE = Path("/usr/share/containers/seccomp.json")
# Podman's and CRI-O's profile allows these. Docker's and containerd's allow them only with a capability.
ALSO_WITHHELD = {"pidfd_getfd", "kcmp", "unshare", "setns", "mount", "umount2", "clone3"}


def seccomp():
    profile = json.loads(PROFILE.read_text())
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    rules = []
    for rule in profile["syscalls"]:
        needs = rule.get("includes") or {}
        names = sorted(set(rule["names"]) - ALSO_WITHHELD)
        if names and not needs.get("caps") and architecture in needs.get("arches", [architecture]):
            rules.append(
                {"names": names, **{key: rule[key] for key in ("action", "args", "errnoRet") if rule.get(key)}}
            )
    return {"defaultAction": profile["defaultAction"], "defaultErrnoRet": profile["defaultErrnoRet"], "syscalls": rules}


def main(user, *command):
    with tempfile.TemporaryDirectory() as bundle:
        root = Path(bundle, "rootfs")
        root.mkdir(mode=0o755)
        subprocess.run(["runc", "spec", "--bundle", bundle], check=True)
        config = json.loads(Path(bundle, "config.json").read_text())
        config["mounts"] = [each for each in config["mounts"] if each["type"] != "cgroup"]
        folders = []
        for entry in Path("/").iterdir():
            if entry.is_symlink():
                (root / entry.name).symlink_to(os.readlink(entry))
            elif entry.is_dir() and entry.name not in ("proc", "sys", "dev", "run", "root"):
                folders.append(entry)
        # Other users cannot enter root's home, so only what they need of it is there.
        folders += [each for each in {Path(sys.base_prefix), Path(__file__).parents[2]} if each.parts[1] == "root"]
        config["mounts"] += [{"destination": str(at), "source": str(at), "options": ["rbind"]} for at in folders]
        config["linux"]["seccomp"] = seccomp()
        config["process"].update(
            args=command,
            env=[f"{name}={value}" for name, value in os.environ.items()],
            cwd=os.getcwd(),
            user={"uid": int(user), "gid": int(user)},
            capabilities={},
            terminal=False,
        )
        Path(bundle, "config.json").write_text(json.dumps(config))
        return subprocess.call(["runc", "--root", f"{bundle}/state", "run", "--bundle", bundle, Path(bundle).name])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""The pod recipe under runc: no root, no capabilities, and the command as the container's first process."""

import json
import os
import re

import pytest
import yaml

from deployments.machine import NOBODY, PATH, numbered, recipes, require
from support.waiting import eventually

ROWS = 185


class Pod:
    """Its volumes outlast its containers, as a pod's do."""

    def __init__(self, machine, name):
        self.machine, self.name, self.folder = machine, name, f"/run/pods/{name}"
        self.id = f"fsshim-{os.getpid()}-{name}"
        self.recipe = yaml.safe_load(recipes("cluster.md", "Kubernetes and Kubeflow")[0])
        machine.new_log(name)
        machine.run("mkdir", "-p", f"{self.folder}/rootfs")
        for link in "bin", "lib", "lib64":
            machine.run("ln", "-s", f"usr/{link}", f"{self.folder}/rootfs/{link}")
        machine.run("runc", "spec", "--bundle", self.folder)
        self._defaults = machine.file(f"{self.folder}/config.json").read_text()
        self.empty_volumes()

    def empty_volumes(self):
        for volume in self.recipe["volumes"]:
            assert volume["emptyDir"] == {}
            self.machine.run("rm", "-rf", f"{self.folder}/{volume['name']}")
            self.machine.run("install", "-d", "-m", "777", f"{self.folder}/{volume['name']}")

    def start(self, then):
        (container,) = self.recipe["containers"]
        # The one that comes from a secret is only for mounts that need Redis.
        variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
        variables.update(PATH=f"/opt/image/bin:{PATH}", RUN=self.name, ROWS=ROWS, THEN=then)
        folders = {folder: folder for folder in ("/usr", "/etc", "/opt/image", "/mnt/home", "/mnt/out")}
        folders.update({each["mountPath"]: f"{self.folder}/{each['name']}" for each in container["volumeMounts"]})

        config = json.loads(self._defaults)
        config["hostname"] = self.name
        config["mounts"] = [each for each in config["mounts"] if each["type"] != "cgroup"]
        config["mounts"] += [{"destination": to, "source": at, "options": ["rbind"]} for to, at in folders.items()]
        config["process"].update(
            args=container["command"],
            env=[f"{name}={value}" for name, value in variables.items()],
            cwd="/mnt/home",
            user={"uid": NOBODY, "gid": NOBODY},
            capabilities={},
            terminal=False,
        )
        self.machine.write(f"{self.folder}/config.json", json.dumps(config))
        return self.machine.start("runc", "run", "--bundle", self.folder, self.id)

    def stop(self, signal):
        """Signal a job half-way, and return how many rows it had flushed."""
        container = self.start("wait")
        assert eventually(lambda: self.machine.rows_flushed(self.name) > ROWS // 2, 60)
        self.machine.run("runc", "kill", self.id, signal)
        assert container.wait(30), "that is Kubernetes' default grace period"
        return self.machine.rows_flushed(self.name)


@pytest.fixture(scope="module")
def image(machine):
    require("runc")
    machine.install("python3 -m venv /opt/image && /opt/image/bin/pip install .")


@pytest.fixture
def pod(machine, image, request):
    pod = Pod(machine, "-".join(re.findall("[a-z]+", request.node.name)[2:]))
    yield pod
    machine.run("runc", "delete", "--force", pod.id, check=False)


def holds_rows(pod, flushed):
    """The kill may have come between a flush and the note of it."""
    return pod.machine.stored(pod.name) in (numbered(flushed), numbered(flushed + 1))


@pytest.mark.parametrize("options", [[], ["--native"]], ids=["patches", "native"])
def test_a_job_that_ends(options, pod):
    pod.recipe["containers"][0]["command"][2:2] = options
    assert pod.start("end").wait() == 0
    assert pod.machine.stored(pod.name) == numbered(1 + ROWS)


def test_a_deleted_pod_loses_no_flushed_row(pod):
    assert holds_rows(pod, pod.stop("TERM"))


def test_a_restarted_container_carries_on(pod):
    flushed = pod.stop("KILL")
    assert pod.start("end").wait() == 0
    assert holds_rows(pod, flushed + ROWS)


def test_a_new_pod_carries_on_after_a_kill(pod):
    flushed = pod.stop("KILL")
    pod.empty_volumes()
    assert pod.start("end").wait() == 0
    assert holds_rows(pod, flushed + ROWS)

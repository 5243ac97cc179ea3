"""The Ray recipe on a local Ray, which has only loopback to listen on."""

import pytest

from deployments.machine import recipes

DRIVER = """
import ray

{init}


def append(row):
    try:
        with open("/mnt/out/{name}", "a") as log:
            log.write(f"{{row}}\\n")
    except PermissionError:
        print("refused")


@ray.remote
class Actor:
    def append(self, row):
        append(row)


ray.get(ray.remote(append).remote(1))
actor = Actor.remote()
ray.get([actor.append.remote(row) for row in range(2, 50)])
"""


@pytest.fixture(scope="module")
def python(machine):
    machine.install("python3 -m venv /opt/ray && /opt/ray/bin/pip install --no-compile ray .")
    return "/opt/ray/bin/python"


@pytest.mark.parametrize("name, rows", [("bare", 1), ("recipe", 50)])
def test_tasks_and_actors_append_to_a_log(name, rows, machine, python):
    machine.new_log(name)
    init = recipes("cluster.md", "Ray")[0] if name == "recipe" else "ray.init()"
    machine.write("/mnt/home/driver.py", DRIVER.format(init=init, name=name))
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/run", "FSSHIM_SCRATCH": "/var/tmp"}
    # Nothing outlives the driver, as at the end of a container.
    machine.run("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", python, "driver.py", env=variables)
    assert machine.stored(name).split() == list(map(str, range(rows)))

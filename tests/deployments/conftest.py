"""These are named try_*.py, so that only scripts/try-deployments runs them."""

from contextlib import closing

import pytest

from deployments.machine import TRAIN, Machine
from support.mounts import mounted


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mount")
    with mounted("s3", folder / "backing", folder / "point", permissions=True) as mount:
        mount.backing.chmod(0o777)
        with closing(Machine(tmp_path_factory.mktemp("machine"), mount)) as machine:
            machine.write("/mnt/home/train.py", TRAIN)
            yield machine

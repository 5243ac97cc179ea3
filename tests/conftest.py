"""The `mount`, `jobs` and `real` fixtures, and the rules for skipping."""

import itertools
import os
from contextlib import ExitStack

import pytest

from support import Unavailable
from support.clients import Clients
from support.environments import IS_QUICK
from support.jobs import Jobs
from support.mounts import mounted

# These files take longest. They start first, so that no worker is left alone with one at the end.
LONGEST = [
    "test_network_shares.py",
    "test_frameworks.py",
    "test_store_frameworks.py",
    "test_tensorflow_checkpoints.py",
    "test_every_line.py",
    "test_hosts.py",
    "test_detectron2.py",
    "test_tensorflow_cluster.py",
    "test_object_stores.py",
    "test_cpython.py",
    "test_h5py_suite.py",
]


def pytest_configure():
    # The tests judge what a job left on a mount, so they must see it as it is.
    if os.environ.get("FSSHIM", "").strip().lower() not in ("", "0", "false", "no", "off"):
        raise pytest.UsageError("unset FSSHIM: the tests switch fsshim on in their jobs only")


def needs_another_python(item):
    return hasattr(item, "callspec") and item.callspec.params.get("python", "current") != "current"


def pytest_collection_modifyitems(config, items):
    if IS_QUICK:
        config.hook.pytest_deselected(items=[item for item in items if needs_another_python(item)])
        items[:] = [item for item in items if not needs_another_python(item)]
    items.sort(key=lambda item: LONGEST.index(item.path.name) if item.path.name in LONGEST else len(LONGEST))


def forbid_skip_in_ci(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI", "").lower() == "true":
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Unavailable):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, f"Skipped: {call.excinfo.value}")
    return forbid_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip_in_ci((yield))


@pytest.fixture
def mount(tmp_path_factory):
    """`mount("hdfs", **overrides)` gives a Mount; with `backing=other.backing`, a second host's view."""
    # Not under tmp_path, whose name would give the test's profile away and which tests want empty.
    folder = tmp_path_factory.mktemp("mounts")
    numbers = itertools.count(1)
    with ExitStack() as stack:

        def make(profile, backing=None, point=None, **overrides):
            number = next(numbers)
            backing, point = backing or folder / f"backing{number}", point or folder / f"mount{number}"
            return stack.enter_context(mounted(profile, backing, point, **overrides))

        yield make


@pytest.fixture
def jobs(tmp_path_factory, mount):
    # Asks for `mount` so that jobs are killed before their mounts go.
    with Jobs(tmp_path_factory.mktemp("jobs")) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def servers():
    with Clients() as clients:
        yield clients


@pytest.fixture
def real(servers):
    """`real("smb")` gives an empty share or bucket, mounted twice by a real client; see support/clients.py."""
    with ExitStack() as stack:
        yield lambda kind: stack.enter_context(servers.open(kind))

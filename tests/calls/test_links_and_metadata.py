"""Links as copies on request; chmod, utime, xattr and fsync skipped where the mount has none."""

import errno
import os

import pytest

from support.trees import contents

IN_MOUNT = "import os, sys; os.chdir(sys.argv[1])\n"
COPY = {"FSSHIM_LINKS": " Copy "}


@pytest.fixture(params=["azureml", "s3", "hdfs", "rclone"])
def run_folder(request, mount):
    m = mount(request.param)
    (m.backing / "run" / "step-1").mkdir(parents=True)
    (m.backing / "run" / "step-1" / "weights").write_bytes(b"w")
    return m


def test_links_fail_as_before_with_a_hint(run_folder, jobs):
    for call in "os.symlink('step-1', 'run/latest')", "os.link('run/step-1/weights', 'run/best')":
        native, shimmed = (
            jobs.run(IN_MOUNT + call, run_folder.path, shim=on, check=False).stderr.splitlines()[-1] for on in (0, 1)
        )
        assert shimmed.startswith(native.partition(": '")[0]) and "FSSHIM_LINKS=copy" in shimmed
    assert os.listdir(run_folder.backing / "run") == ["step-1"]


def test_links_become_copies_on_request(run_folder, jobs):
    code = """
        import os, pathlib, sys
        os.chdir(sys.argv[1])
        pathlib.Path("run/latest").symlink_to("step-1")
        os.symlink("step-1/weights", "run/last")
        os.link("run/step-1/weights", "best")
        for call in os.symlink, os.link:
            try:
                call(os.path.abspath("run/last"), "best")
            except FileExistsError:
                print("exists")
    """
    done = jobs.run(code, run_folder.path, env=COPY)
    files = {name for name, data in contents(run_folder.backing).items() if data == b"w"}
    assert files == {"best", "run/last", "run/latest/weights", "run/step-1/weights"}
    assert done.stdout.split() == ["exists"] * 2 and done.stderr.count("do not follow later changes") == 2


@pytest.mark.parametrize("source, reason", [("missing", "does not exist"), ("huge", "1 GiB"), (".", "folder")])
def test_what_no_copy_can_stand_for_gets_the_original_error(source, reason, mount, jobs):
    m = mount("azureml")
    (m.backing / "huge").mkdir()
    with open(m.backing / "huge" / "sparse", "w") as file:
        file.truncate(2 << 30)
    failure = jobs.run(IN_MOUNT + f"os.symlink({source!r}, 'latest')", m.path, env=COPY, check=False).stderr
    assert "Errno 95" in failure and reason in failure
    assert os.listdir(m.backing) == ["huge"]


@pytest.mark.parametrize("profile", ["no-metadata", "s3", "bindfs", "rclone"])
def test_refused_metadata_is_skipped_with_one_warning(profile, mount, jobs):
    code = """
        import os, pathlib, shutil, sys
        for name in "one", "two":
            pathlib.Path(name).write_text(name)
            shutil.move(name, sys.argv[1])
            shutil.copy2(os.path.join(sys.argv[1], name), os.path.join(sys.argv[1], name + "-copy"))
            os.setxattr(os.path.join(sys.argv[1], name), "user.note", b"x")
            with open(os.path.join(sys.argv[1], "metrics"), "w") as file:
                file.write(name)
                file.flush()
                os.fsync(file.fileno())
            os.fsync(os.open(sys.argv[1], os.O_RDONLY))
    """
    assert jobs.run(code, mount(profile).path, shim=False, check=False).returncode == 1
    m = mount(profile)
    warnings = jobs.run(code, m.path).stderr.splitlines()
    assert warnings and len(set(warnings)) == len(warnings) and all("skipping" in line for line in warnings)
    assert contents(m.backing) == {
        **{"one": b"one", "one-copy": b"one", "two": b"two", "two-copy": b"two"},
        "metrics": b"two",
    }


def test_real_metadata_errors_surface(mount, jobs):
    m = mount("no-metadata")
    assert "FileNotFoundError" in jobs.run(IN_MOUNT + "os.chmod('missing', 0o600)", m.path, check=False).stderr
    assert "Errno 9" in jobs.run("import os; os.fsync(999)", check=False).stderr
    m = mount("hdfs")
    (m.backing / "immutable").touch()
    strace = ["strace", "-qq", "-o", os.devnull, "-P", m.path / "immutable", "-e", "inject=chmod,fchmodat:error=EPERM"]
    done = jobs.run("import os, sys; os.chmod(sys.argv[1], 0o600)", m.path / "immutable", prefix=strace, check=False)
    assert f"Errno {errno.EPERM}" in done.stderr

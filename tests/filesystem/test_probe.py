"""The probe finds what each mount lacks, once, and leaves nothing behind."""

import errno
import json
import os

import pytest

from support.mounts import mounted
from support.trees import contents

LINKS = {"hard-link", "symlink"}
RENAMES = {"rename", "replace", "replace-open", "rename-directory"}
LOCKS = {"flock", "fcntl"}
LACKS = {
    "healthy": set(),
    "hdfs": {"random-write", "update", "read-back", "truncate", "replace", "replace-open", *LINKS},
    "azureml": {*RENAMES, *LINKS},
    "nolocks-9": {*LOCKS, "flock-any-mode"},
    "nfs4": {"flock-any-mode"},
    "nfs3-hang": {*LOCKS, "flock-any-mode"},
    "locks-always-granted": LOCKS,
    "unlock-fails": LOCKS,
    "sequential": {"random-write", "update", "append", "read-back", "write-after-fsync", "truncate", "chmod", "utime"}
    | RENAMES
    | LINKS,
    "databricks": {"random-write", "update", "append", "truncate", "mmap", *LINKS},
    "gcsfuse": {"rename-directory", "hard-link"},
    "alluxio": {"random-write", "update", "append", "mmap", *LINKS},
    "no-metadata": {"chmod", "utime", "xattr", "fsync", "directory-fsync"},
    "bindfs": {"chmod", "unlink-open", *RENAMES},
    "hdfs-defaults": {"random-write", "update", "read-back", "read-while-writing", "truncate", *LINKS}
    | {"replace", "replace-open"},
    "gcsfuse-defaults": {"rename-directory", "hard-link", "fresh-names", "xattr", "socket", "fifo"},
    "nfs-silly": {"unlink-open"},
    "smb-open": {"unlink-open", "replace-open"},
    "rename-lag": {"fresh-names"},
    "fixed-owner": {"chown"},
    "lustre-xattr": {"copy-xattr"},
    "direct-io": {"mmap"},
    "gpfs-sendfile": {"sendfile"},
    "no-sockets": {"socket", "fifo"},
}
WRITE = "import sys; open(sys.argv[1], 'r+').write('x')"


def probe(jobs, path, **options):
    return json.loads(jobs.cli("probe", path, "--json", shim=False, **options).stdout)


def having(found, verdict):
    return {name for name, answer in found["capabilities"].items() if answer["supported"] is verdict}


@pytest.mark.parametrize("profile", LACKS)
def test_it_finds_what_a_profile_lacks(profile, mount, jobs):
    m = mount(profile)
    found = probe(jobs, m.path)
    assert (having(found, False), having(found, None)) == (LACKS[profile], set())
    assert contents(m.backing) == {}


def test_it_reads_rclone(mount, jobs):
    m = mount("rclone")
    found = probe(jobs, m.path)
    assert {"random-write", "update", "append", "read-back", "read-while-writing"} <= having(found, False)
    assert "rename-directory" in having(found, False)
    assert {"rename", "replace", "unlink", *LOCKS} <= having(found, True)
    assert found["locks"]["flock"]["scope"] == "host" and contents(m.backing) == {}


def test_it_catches_a_mount_that_stores_the_wrong_bytes(mount, jobs):
    table = jobs.cli("probe", mount("alluxio").path).stdout
    assert any(line.split()[:2] == ["random-write", "no"] and "wrong bytes" in line for line in table.splitlines())


@pytest.mark.parametrize("profile, scope", [("healthy", "host"), ("nfs4", "unknown"), ("nolocks-38", "fails")])
def test_it_reports_the_scope_of_locks(profile, scope, mount, jobs):
    assert {lock["scope"] for lock in probe(jobs, mount(profile).path)["locks"].values()} == {scope}


def test_could_not_test_is_not_unsupported(mount, jobs):
    read_only, full = mount("nolocks-37", read_only=True), mount("healthy")
    (read_only.backing / "data").write_text("x")
    found = probe(jobs, read_only.path / "data")
    assert (having(found, False), having(found, True)) == (LOCKS, {"advisory-locks"})
    full.fail(errno.ENOSPC, repeat=True, kinds="write")
    assert having(probe(jobs, full.path), False) == set() and contents(full.backing) == {}


def test_an_assumption_overrides_what_was_probed(mount, jobs):
    m = mount("hdfs")
    found = probe(jobs, m.path, env={"FSSHIM_ASSUME": f"{m.path}=no-rename,truncate"})
    assert having(found, False) == LACKS["hdfs"] - {"truncate"} | {"rename"}


def test_a_local_disk_is_not_written_to(jobs):
    os.utime(jobs.cwd, (0, 0))
    code = "import fsshim, json; print(json.dumps(fsshim.probe(b'.')))"
    assert having(json.loads(jobs.run(code).stdout), False) == set() and os.stat(jobs.cwd).st_mtime == 0


def test_a_missing_path_is_a_clear_error(jobs):
    done = jobs.cli("probe", "no such folder", check=False)
    assert done.returncode == 2 and "no such folder" in done.stderr and "Traceback" not in done.stderr


def test_readers_never_probe(mount, jobs):
    m = mount("hdfs")
    (m.backing / "data").write_text("x")
    jobs.run("import os, sys; open(sys.argv[1] + '/data').read(); os.listdir(sys.argv[1])", m.path)
    assert m.log == []


def test_another_filesystem_at_the_same_place_is_probed_afresh(tmp_path, jobs):
    for profile in "healthy", "alluxio":
        with mounted(profile, tmp_path / "backing", tmp_path / "point") as m:
            (m.backing / "file").write_text("abc")
            jobs.run(WRITE, m.path / "file")
            assert (m.backing / "file").read_text() == "xbc"


def test_a_mount_that_cannot_delete_keeps_one_probe_folder(mount, jobs):
    first = mount("sequential-nodelete")
    second = mount("sequential-nodelete", backing=first.backing)
    for m, host in (first, "a"), (first, "a"), (second, "b"):
        assert "unlink" in having(probe(jobs, m.path, host=host), False)
    assert len(os.listdir(first.backing)) == 1
    assert not any(path.is_fifo() or path.is_socket() for path in first.backing.rglob("*"))
    probe(jobs, mount("sequential", backing=first.backing).path)
    assert contents(first.backing) == {}


def test_mountpoint_is_described_and_not_written_to(mount, jobs):
    m = mount("s3-no-flags", out_of_view=True)
    found = probe(jobs, m.path)
    jobs.run("import sys; open(sys.argv[1], 'w').write('x')", m.path / "file")
    assert "random-write" in having(found, False) and {"unlink", "rename"} <= having(found, None)
    assert contents(m.backing) == {"file": b"x"}


def test_probing_does_not_end_an_upload_on_rclone(mount, jobs):
    m = mount("rclone")
    code = """
        import io, os, sys
        os.chdir(sys.argv[1])
        native = io.FileIO("native", "w")
        native.write(b"1")
        with open("file", "w") as file:
            file.write("ab")
            file.seek(0)
            file.write("x")
        native.write(b"2")
        native.close()
    """
    jobs.run(code, m.path)
    assert contents(m.backing) == {"native": b"12", "file": b"xb"}

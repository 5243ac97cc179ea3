"""Settings as people type them, and the store behind a mount."""

import os
import subprocess

import pytest

from fsshim.base import settings
from fsshim.filesystem import mounts, stores
from fsshim.filesystem.mounts import Mount


@pytest.mark.parametrize(
    "text, folders",
    [
        ("/mnt/a", ["/mnt/a"]),
        (" /mnt/a/ : /mnt/b// ", ["/mnt/a", "/mnt/b"]),
        ("/mnt/a,/mnt/b;~/c /mnt/d\n/mnt/e,", ["/mnt/a", "/mnt/b", "/home/u/c", "/mnt/d", "/mnt/e"]),
        (":/mnt/a::/mnt/*", ["/mnt/a", "/mnt"]),
        ("/mnt/my données, v2:/gvfs/smb:server=a,share=b", ["/mnt/my données, v2", "/gvfs/smb:server=a,share=b"]),
        ("in put,out", ["/usr/in put", "/usr/out"]),
    ],
)
def test_a_list_of_mounts(text, folders, monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.chdir("/usr")
    chosen = settings.read({"mounts": text})
    assert list(chosen.mounts) == folders
    assert settings.read({"mounts": chosen.as_variables()["FSSHIM_MOUNTS"]}).mounts == chosen.mounts


@pytest.mark.parametrize(
    "text, size", [("0", 0), (4096, 4096), ("500m", 500 << 20), ("1.5 GiB", 3 << 29), ("20Gi", 20 << 30), ("2KB", 2048)]
)
def test_a_size(text, size):
    assert settings.read({"scratch_limit": text}).scratch_limit == size


@pytest.mark.parametrize("text", ["-1", "lots", "G", "5GG", "5i", "1,5G", "10%"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="500M or 20G"):
        settings.read({"scratch_limit": text})


@pytest.mark.parametrize("name", ["mounts", "skip_mounts"])
def test_a_bad_list_of_mounts_serves_none(name):
    complaints = []
    assert settings.read({name: "s3://bucket"}, complaints.append).mounts == ()
    assert len(complaints) == 1


@pytest.mark.parametrize(
    "command, store",
    [
        ("mount-s3 one POINT", "s3/one"),
        ("/bin/mount-s3 --allow-delete --region eu one POINT/ --prefix runs/ -f", "s3/one/runs"),
        ("mount.mount-s3 s3://one/runs/ POINT -o rw,allow-delete", "s3/one/runs"),
        ("mount-s3 --endpoint-url=https://key:hunter2@minio:9000 two POINT", "minio:9000/two"),
        ("mount-s3 --new-switch one POINT", None),
        ("mount-s3 one /dev/fd/3", None),
        ("s3fs one:/runs POINT -o passwd_file=/x,url=http://minio/", "minio/one/runs"),
        ("fuse_dfs dfs://node:8020 POINT -obig_writes", "node:8020"),
        ("blobfuse2 mount POINT --config-file=azure.yaml", "team/data"),
        ("blobfuse2 mount POINT --config-file azure.yaml --container-name=logs --subdirectory=a", "team/logs/a"),
        ("blobfuse2 mount POINT", None),
    ],
)
def test_the_store_is_read_from_the_daemons_command_line(command, store, tmp_path):
    (tmp_path / "azure.yaml").write_text(
        "azstorage:\n  account-name: team\n  account-key: hunter2\n  container: data\n"
    )
    # A shell that waits stands in for the daemon.
    program, *arguments = command.replace("POINT", str(tmp_path)).split()
    waiting = [program, "-sc", "echo; read _", *arguments]
    with subprocess.Popen(
        waiting, executable="sh", stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path
    ) as daemon:
        daemon.stdout.readline()
        assert stores.identity(Mount(f"1 1 0:0 / {tmp_path} rw - fuse none rw,user_id={os.getuid()}")) == store


def test_a_store_is_known_again_when_it_is_mounted_elsewhere(mount):
    first = mount("s3")
    others = [mount("s3-no-flags", backing=first.backing), mount("s3"), mount("s3", out_of_view=True)]
    mounts.forget()
    found, same, other, hidden = (stores.identity(mounts.mount_of(str(m.path))) for m in (first, *others))
    assert found == same != other and found and other and hidden is None

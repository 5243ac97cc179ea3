"""Real gcsfuse, s3fs and rclone, with their default options."""

import json
from contextlib import suppress

import pytest

from support.clients import STORES
from support.real_jobs import HELD, PATIENCE, litter, lock_trial, run_cases
from support.redis_server import redis_server
from support.trees import contents

pytestmark = pytest.mark.timeout(2 * PATIENCE)


@pytest.mark.parametrize("kind", STORES)
def test_everyday_jobs(real, jobs, kind):
    run_cases(jobs, "everyday_jobs.py", [real(kind)])


@pytest.mark.parametrize("kind", ["gcsfuse", "s3fs", "rclone"])
def test_lock_files_exclude_another_host(real, kind):
    status, verdicts = lock_trial(real(kind))
    assert verdicts["kernel flock"].startswith("OVERLAPPED")
    assert (status, verdicts["fsshim flock"], verdicts["fsshim fcntl"]) == (0, HELD, HELD)


def test_redis_excludes_another_host_on_rclone_with_a_write_cache(real):
    with redis_server() as server:
        status, verdicts = lock_trial(real("rclone-writes"), FSSHIM_LOCKS=server.url)
    assert verdicts["kernel flock"].startswith("OVERLAPPED")
    assert (status, verdicts["fsshim flock"], verdicts["fsshim fcntl"]) == (0, HELD, HELD)


COUNT = """
    import pathlib, sys, filelock

    counter = pathlib.Path(sys.argv[1], "counter")
    for _ in sys.stdin:
        with filelock.FileLock(f"{counter}.lock"):
            counter.write_text(str(int(counter.read_text()) + 1))
        print("added")
"""


def count_on_two_hosts(bucket, paths):
    """Each host adds 1 fifteen times. They start each round together, so that their turns alternate."""
    (paths[0] / "counter").write_text("0")
    hosts = [bucket.jobs.start(COUNT, path, host=host) for path, host in zip(paths, "ab")]
    with suppress(AssertionError):  # a host has died, which its status shows
        for _ in range(15):
            for host in hosts:
                host.send()
            for host in hosts:
                host.expect("added")
    return [host.finish(check=False) for host in hosts]


@pytest.mark.parametrize("kind", ["s3fs", "rclone"])
def test_two_hosts_update_a_counter(real, kind):
    bucket = real(kind)
    assert [done.stderr for done in count_on_two_hosts(bucket, [bucket.path, bucket.other]) if done.returncode] == []
    assert (bucket.stored() / "counter").read_text() == "30"


def test_two_hosts_update_a_counter_on_gcsfuse_or_are_told_the_option(real):
    bucket = real("gcsfuse")
    ended = count_on_two_hosts(bucket, [bucket.path, bucket.other])
    for done in ended:
        assert not done.returncode or "--metadata-cache-ttl-secs" in done.stderr.splitlines()[-1], done.stderr
    added = sum(done.stdout.count("added") for done in ended)
    assert (bucket.stored() / "counter").read_text() == str(added)
    assert added == 30 or any(done.returncode for done in ended)


def test_two_hosts_update_a_counter_on_gcsfuse_with_that_option(real):
    bucket = real("gcsfuse")
    with bucket.mounted("--metadata-cache-ttl-secs=0") as here, bucket.mounted("--metadata-cache-ttl-secs=0") as there:
        assert [done.stderr for done in count_on_two_hosts(bucket, [here, there]) if done.returncode] == []
    assert (bucket.stored() / "counter").read_text() == "30"


def test_two_hosts_create_one_lock_file_at_once_on_gcsfuse(real):
    """gcsfuse makes the object at the close, so both can create it, and the second close finds the first's."""
    code = """
        import fcntl, os, sys

        descriptor = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            print("tried: granted")
        except BlockingIOError:
            print("tried: busy")
        input()
        os.close(descriptor)
    """
    bucket = real("gcsfuse")
    hosts = []
    for path, host, outcome in ((bucket.path, "a", "granted"), (bucket.other, "b", "busy")):
        hosts.append(bucket.jobs.start(code, path / "lock", host=host))
        assert outcome in hosts[-1].expect("tried")
    for host in hosts:
        host.send()
        host.finish()
    assert [path.name for path in bucket.stored().iterdir()] == ["lock"]


def test_doctor_advises_the_write_cache_only_where_it_is_off(real):
    def advice(kind):
        bucket = real(kind)
        (mount,) = json.loads(bucket.jobs.cli("doctor", "--json", bucket.path, check=False).stdout)["mounts"]
        return str(mount["advice"])

    assert "--vfs-cache-mode" in advice("rclone")
    assert "--vfs-cache-mode" not in advice("rclone-writes")


def test_s3fs_renames_a_folder_that_has_a_subfolder(real):
    code = """
        import os, pathlib, sys

        os.makedirs(f"{sys.argv[1]}/old/sub")
        pathlib.Path(sys.argv[1], "old/sub/file").write_text("data")
        os.rename(f"{sys.argv[1]}/old", f"{sys.argv[1]}/new")
        assert os.listdir(sys.argv[1]) == ["new"]
    """
    bucket = real("s3fs")
    assert "Directory not empty" in bucket.jobs.run(code, bucket.path / "plain", shim=False, check=False).stderr
    bucket.jobs.run(code, bucket.path / "shim")
    stored = bucket.stored()
    assert [path.name for path in (stored / "shim").iterdir()] == ["new"]
    assert (stored / "shim/new/sub/file").read_text() == "data"
    assert litter(stored) == []


@pytest.mark.parametrize("locks", ["auto", "files"])
@pytest.mark.parametrize("kind", ["rclone", "rclone-writes"])
def test_no_claim_stays_in_rclones_bucket(real, kind, locks):
    bucket = real(kind)
    (bucket.path / "log").write_text("first\n")
    for work in ("print('second', file=file)", "fcntl.flock(file, fcntl.LOCK_EX)"):
        code = f"import fcntl, sys\nfile = open(sys.argv[1], 'a')\n{work}"
        bucket.jobs.run(code, bucket.path / "log", env={"FSSHIM_LOCKS": locks})
    stored = bucket.stored()
    assert [path.name for path in stored.rglob("*")] == ["log"]
    assert (stored / "log").read_text() == "first\nsecond\n"


def test_an_empty_file_that_rclone_uploads_late_does_not_return(real):
    code = """
        import os, sys, tempfile

        os.chdir(sys.argv[1])
        for number in range(5):
            tempfile.TemporaryFile(dir=".").close()
            with open(f"gone{number}", "wb"):
                os.unlink(f"gone{number}")
            with open(f"kept{number}", "wb") as file:
                file.seek(2)
                file.write(b"data")
    """
    bucket = real("rclone")
    bucket.jobs.run(code, bucket.path)
    assert contents(bucket.stored()) == {f"kept{number}": b"\0\0data" for number in range(5)}

"""What FSSHIM_LOCKS chooses, and folders that a process cannot write."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import Unavailable
from support.lockers import Locker, names_in, two_hosts
from support.redis_server import redis_server

PASSWORD = "s3cret"


@pytest.mark.parametrize(
    "profile, overrides, mode, excludes, says",
    [
        ("healthy", {}, "auto", (True, False), None),
        ("healthy", {}, "files", (True, True), "lock files"),
        ("rclone", {"options": ["--dir-cache-time", "0"]}, "files", (True, True), "lock files"),
        ("s3", {}, "auto", (True, True), "reach only this host; using lock files"),
        ("sequential-nodelete", {"locks": 38}, "auto", (True, False), "cannot delete lock files"),
        ("nolocks-37", {}, "local", (True, False), "this host only"),
        ("nolocks-37", {}, "off", (False, False), "excluding nobody"),
    ],
)
def test_whom_a_mode_excludes(mount, jobs, tmp_path, profile, overrides, mode, excludes, says):
    here, there = two_hosts(mount, profile, **overrides)
    holder, near, far = (
        Locker(jobs, each.path / "f", host=host, env={"FSSHIM_LOCKS": mode})
        for each, host in ((here, "a"), (here, "a"), (there, "b"))
    )
    holder.do("lock(file, EX)")
    assert (not near.can_lock(), not far.can_lock()) == excludes

    holder.do(f"local = open({str(tmp_path / 'f')!r}, 'a'); lock(local, EX)")
    assert near.ask(f"lock(open({str(tmp_path / 'f')!r}), EX | NB)") == "busy", "a local disk keeps its locks"
    assert names_in(tmp_path) == ["f"]
    stderr = holder.job.finish().stderr
    assert says in stderr if says else stderr == ""


def test_a_lock_that_cannot_be_had_is_refused_and_never_weakened(mount, jobs):
    folder = mount("healthy")
    with redis_server("--requirepass", PASSWORD) as server:
        url = f"redis://:{PASSWORD}@127.0.0.1:{server.port}/1"
        holder, rival, mistaken, stalled, bare, mistyped = (
            Locker(jobs, folder.path / "f", env={"FSSHIM_LOCKS": mode}, python=python)
            for mode, python in [
                (url, "current"),
                (url, "current"),
                (url.replace(PASSWORD, f"not-{PASSWORD}"), "current"),
                (url + "?socket_timeout=0.2", "current"),
                (url, "old"),
                (url.replace("redis", "reddis"), "current"),
            ]
        )
        holder.do("lock(file, EX)")
        assert not rival.can_lock()
        holder.do("lock(file, UN)")
        assert mistaken.ask("lock(file, EX)") == "ENOLCK" and "cannot use the Redis server" in mistaken.message
        assert bare.ask("lock(file, EX)") == "ENOLCK" and "pip install redis" in bare.message
        assert mistyped.ask("lock(file, EX)") == "ENOLCK" and "not valid" in mistyped.message
        server.process.send_signal(signal.SIGSTOP)
        assert stalled.ask("lock(file, EX)") == "ENOLCK" and "Timeout" in stalled.message
        # filelock 3.0 takes every OSError for a busy lock, and would wait for ever.
        assert bare.ask("import filelock; filelock.FileLock(path).acquire()") == "RuntimeError"
    assert rival.ask("lock(file, EX)") == "ENOLCK" and f"127.0.0.1:{server.port}" in rival.message
    assert Locker(jobs, folder.path / "f", shim=False).can_lock(), "a refusal leaves no lock behind"
    for locker in (rival, mistaken, stalled, bare, mistyped):
        done = locker.job.finish()
        assert "locks are refused" in done.stderr
        assert PASSWORD not in done.stdout + done.stderr


def test_redis_over_tls(mount, jobs, tmp_path):
    if not shutil.which("openssl"):
        raise Unavailable("openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    options = ["--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no"]
    with redis_server(*options, port_option="--tls-port") as server:
        env = {"FSSHIM_LOCKS": f"rediss://127.0.0.1:{server.port}/0?ssl_ca_certs={certificate}"}
        holder, rival = (Locker(jobs, each.path / "f", env=env) for each in two_hosts(mount, "healthy"))
        holder.do("lock(file, EX)")
        assert not rival.can_lock()
        holder.do("lock(file, UN)")
        assert rival.can_lock()


def test_a_folder_that_cannot_be_written_excludes_this_host_and_says_so(mount, jobs):
    writable = mount("nolocks-37")
    writer = Locker(jobs, writable.path / "f", host="a")
    path = mount("nolocks-37", backing=writable.backing, read_only=True).path / "f"
    first, second = (Locker(jobs, path, mode="r", host="b") for _ in range(2))
    writer.do("lock(file, EX)")
    assert not first.can_lock("SH"), "a claim that can be seen is respected"
    writer.do("lock(file, UN)")
    first.do("lock(file, EX)")
    assert not second.can_lock("SH")
    assert "exclude this host only" in first.job.finish().stderr
    assert second.can_lock()


@pytest.fixture
def open_folder():
    """A sticky folder that every user can reach. It is local, since the modelled mounts admit one user."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder).resolve()


def test_another_user_joins_a_lock_and_succeeds_a_dead_holder(jobs, open_folder):
    if os.geteuid():
        raise Unavailable("only root can be two users")
    env = {"FSSHIM_ASSUME": f"{open_folder}=no-flock"}
    first, second = (Locker(jobs, open_folder / "f", env=env) for _ in range(2))
    first.do("os.umask(0o077); lock(file, SH)")
    # Changing user after the imports, because the interpreter's own files may be closed to others.
    second.do("lock(file, SH); lock(file, UN); os.seteuid(65534)")
    assert second.can_lock("SH") and not second.can_lock("EX")
    first.job.kill()
    first.job.wait()
    second.do("lock(file, EX | NB)")
    assert len([name for name in names_in(open_folder) if "/v1." in name]) == 1
    assert "this host only" not in second.job.finish().stderr

"""gcsfuse, s3fs and rclone with their default options, over object stores on loopback.

Servers and clients run in a network namespace that has only loopback, so none can look for a metadata service or
for updates. The mounts are visible outside it, where the jobs run.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import Unavailable
from support.environments import program
from support.jobs import Jobs
from support.mounts import require_fuse, serving
from support.store_server import RELAY, SERVER
from support.waiting import eventually

URL = "http://{}:{}".format(*RELAY)
USER, PASSWORD = "tester", "not-a-secret"
RCLONE = ["rclone", "--config", os.devnull, "--s3-provider=Minio", f"--s3-endpoint={URL}", "--s3-env-auth"]
PROTOCOLS = {"gcsfuse": "gcs", "s3fs": "s3", "rclone": "s3", "rclone-writes": "s3"}

POST_BUCKET = f"""
import json, sys, urllib.request
body, headers = json.dumps({{"name": sys.argv[1]}}).encode(), {{"Content-Type": "application/json"}}
urllib.request.urlopen(urllib.request.Request("{URL}/storage/v1/b?project=tests", body, headers))
"""


def server_command(protocol, folder):
    if protocol == "s3":
        return [program("stores", "minio"), "server", "--quiet", "--address", "{}:{}".format(*SERVER), folder / "data"]
    server = next(program("gcs", "python").parents[1].glob("lib/*/site-packages/*/vendor/*/bin/fake-gcs-server-*"))
    options = ["-scheme=http", f"-host={SERVER[0]}", f"-port={SERVER[1]}", "-backend=memory", "-log-level=error"]
    return [server, *options, f"-external-url={URL}", "-public-host={}:{}".format(*RELAY)]


def client_command(kind, bucket):
    if kind == "gcsfuse":
        options = ["--anonymous-access", f"--custom-endpoint={URL}/storage/v1/", "--enable-hns=false"]
        return [program("stores", "gcsfuse"), "--foreground", "--disable-autoconfig", *options, bucket]
    if kind == "s3fs":
        return [program("s3fs", "s3fs"), "-f", "-o", f"url={URL},use_path_request_style", bucket]
    return [*RCLONE, "mount", *(["--vfs-cache-mode", "writes"] if kind == "rclone-writes" else []), f":s3:{bucket}"]


def has_unsent_files(cache):
    try:
        records = [path for path in (cache / "rclone" / "vfsMeta").rglob("*") if path.is_file()]
        return any('"Dirty": false' not in record.read_text() for record in records)
    except FileNotFoundError:
        return True


class Server:
    def __init__(self, protocol, folder, pid, env):
        self.protocol, self.folder, self.env = protocol, folder, env
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        self._numbers = itertools.count(1)

    def new_name(self):
        return f"name{next(self._numbers)}"

    def new_bucket(self):
        name = self.new_name()
        command = (
            [*RCLONE, "mkdir", f":s3:{name}"] if self.protocol == "s3" else [sys.executable, "-c", POST_BUCKET, name]
        )
        subprocess.run([*self.enter, *command], env=self.env, check=True)
        return name


class Requests(list):
    """Lines such as "PUT /bucket/name"."""

    @property
    def changes(self):
        return [line for line in self if not line.startswith(("GET ", "HEAD "))]


class Bucket:
    """An empty bucket, mounted at `path` and, as another host would, at `other`."""

    def __init__(self, server, kind):
        self.kind, self._server = kind, server
        self._name = server.new_bucket()
        self._caches = []
        with ExitStack() as stack:
            self.path, self.other = (stack.enter_context(self.mounted()) for _ in range(2))
            self.jobs = stack.enter_context(Jobs(server.folder / server.new_name()))
            self.close = stack.pop_all().close

    @contextmanager
    def mounted(self, *options):
        """One more mount, with empty caches."""
        point, cache = (self._server.folder / self._server.new_name() for _ in range(2))
        point.mkdir()
        self._caches.append(cache)
        command = [*self._server.enter, *client_command(self.kind, self._name), point, *options]
        with serving(command, point, env={**self._server.env, "XDG_CACHE_HOME": str(cache)}, stdout=subprocess.DEVNULL):
            yield point

    @contextmanager
    def counting(self):
        """Gives a list that, after the block, holds the HTTP requests which reached the server during it."""
        log, requests = self._server.folder / "requests", Requests()
        self.settle()
        start = log.stat().st_size
        yield requests
        self.settle()
        requests += log.read_bytes()[start:].decode().splitlines()

    def settle(self):
        """Wait for the uploads that rclone's write cache starts some seconds after a close."""
        assert eventually(lambda: not any(map(has_unsent_files, self._caches)), 120), "rclone did not upload its cache"

    def stored(self):
        """A local copy of all that a fresh mount shows."""
        self.settle()
        copy = self._server.folder / self._server.new_name()
        with self.mounted() as point:
            subprocess.run(["cp", "-R", point, copy], check=True, timeout=120)
        return copy


@contextmanager
def served(protocol):
    require_fuse("unshare", "nsenter", "rclone")
    if os.geteuid():
        raise Unavailable("only root can mount from a network namespace of its own")
    if not shutil.which("ip"):
        raise Unavailable("ip is not installed")
    with tempfile.TemporaryDirectory(prefix="store-") as name, tempfile.TemporaryFile("w+") as errors:
        folder = Path(name).resolve()
        # Nothing else is inherited, so that no client finds this user's own credentials or proxies.
        env = {"PATH": os.environ["PATH"], "HOME": name, "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        env.update(AWS_ACCESS_KEY_ID=USER, AWS_SECRET_ACCESS_KEY=PASSWORD)
        env.update(MINIO_ROOT_USER=USER, MINIO_ROOT_PASSWORD=PASSWORD, MINIO_UPDATE="off", MINIO_BROWSER="off")
        command = ["unshare", "--net", sys.executable, "-m", "support.store_server", folder / "requests"]
        command += server_command(protocol, folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(command, env=env, cwd=folder, start_new_session=True, **pipes) as process:
            if not process.stdout.readline():
                errors.seek(0)
                raise Unavailable(f"could not start the {protocol} server: {errors.read()}")
            yield Server(protocol, folder, process.pid, env)

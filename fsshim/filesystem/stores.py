"""Which bucket, container or cluster is behind a mount whose source is only the name of its program."""

from __future__ import annotations

import functools
import os
import re
from typing import Callable, Iterator

from ..base import settings, system
from ..base.errors import attempt
from ..base.pathnames import basename, join
from . import mounts
from .mounts import Mount

# Options that take no value. An unknown one swallows the next word, which leaves the store unknown.
_SWITCHES = frozenset(
    "-f -d -s --foreground --debug --debug-crt --no-log --log-metrics --read-only --allow-delete --allow-overwrite "
    "--allow-other --allow-root --auto-unmount --incremental-upload --no-sign-request --force-path-style "
    "--transfer-acceleration --dual-stack --requester-pays".split()
)


class _Daemon:
    """A command line, as its plain words and its options: `--name value`, `--name=value` and `-o name=value,name`."""

    def __init__(self, folder: str, arguments: list[str]) -> None:
        self.folder = folder
        self.words: list[str] = []
        self.options: dict[str, str] = {}
        rest = iter(filter(None, arguments))
        for word in rest:
            if word.startswith("-o"):
                self.options.update(option.partition("=")[::2] for option in (word[2:] or next(rest, "")).split(","))
            elif word.startswith("-"):
                name, equals, value = word.partition("=")
                is_alone = equals or word in _SWITCHES
                self.options[name.lstrip("-")] = value if is_alone else next(rest, "")
            else:
                self.words.append(word)

    def path(self, word: str) -> str:
        return os.path.normpath(join(attempt(system.readlink, f"{self.folder}/cwd") or "/", word))


def identity(mount: Mount) -> str | None:
    """The same for one store however it is mounted, and never a secret. None if its daemon is out of view."""
    if not mount.type.startswith("fuse"):
        return None
    # Two mounts in a row can have one line in the table, but not one entry in sysfs.
    entry = attempt(system.lstat, f"/sys/class/bdi/{mount.device}")
    owners = [int(option[8:]) for option in mount.options if option.startswith("user_id=")]
    found = _identity(mount.point, (*owners, 0), entry.st_ino if entry else mount)
    return found and found + mount.root.rstrip("/")


@functools.lru_cache(maxsize=64)
def _identity(point: str, owners: tuple[int, ...], _instance: object) -> str | None:
    """The daemon of a mount that was lazily unmounted may still be there, so two answers are none."""
    found = {describe(daemon) for describe, daemon in _daemons(owners) if point in map(daemon.path, daemon.words)}
    return found.pop() if len(found) == 1 else None


def _daemons(owners: tuple[int, ...]) -> Iterator[tuple[Callable[[_Daemon], str | None], _Daemon]]:
    for name in attempt(system.listdir, "/proc") or ():
        folder = f"/proc/{name}"
        if name.isdigit() and (process := attempt(system.stat, folder)) and process.st_uid in owners:
            program, *arguments = _text_of(f"{folder}/cmdline").split("\0")
            if describe := _PROGRAMS.get(basename(program).rpartition(".")[2]):  # from fstab: mount.mount-s3
                yield describe, _Daemon(folder, arguments)


def _bucket(daemon: _Daemon) -> str | None:
    """Mountpoint's is `BUCKET --prefix P/` or `s3://BUCKET/P/`, and s3fs's is `BUCKET:/P`."""
    if len(daemon.words) < 2:
        return None
    name = daemon.words[-2].replace("s3://", "").replace(":/", "/")
    endpoint = daemon.options.get("endpoint-url") or daemon.options.get("url") or "s3"
    return _name(endpoint, name, daemon.options.get("prefix", ""))


def _cluster(daemon: _Daemon) -> str | None:
    """The address of HDFS is a word, or the options `server` and `port`."""
    addresses = [word for word in daemon.words if "://" in word]
    if "server" in daemon.options:
        addresses.append(f"{daemon.options['server']}:{daemon.options.get('port', '')}".rstrip(":"))
    return _name(addresses[0]) if addresses else None


def _container(daemon: _Daemon) -> str | None:
    """blobfuse2 takes each part from an option, else from its environment, else from its file."""
    file = _text_of(daemon.path(daemon.options.get("config-file", "config.yaml")))
    variables = _text_of(f"{daemon.folder}/environ")

    def part(option: str, variable: str, key: str) -> str:
        found = re.search(rf"(?:^|\0){variable}=([^\0]+)", variables) if variable else None
        found = found or re.search(rf"^\s+{key}:\s*[\"']?([^\s\"']+)", file, re.MULTILINE)
        return daemon.options.get(option) or (found[1] if found else "")

    account = part("", "AZURE_STORAGE_ACCOUNT", "account-name")
    container = part("container-name", "AZURE_STORAGE_ACCOUNT_CONTAINER", "container")
    return _name(account, container, part("subdirectory", "", "subdirectory")) if account and container else None


def _name(server: str, *path: str) -> str:
    address = settings.without_password(server).rpartition("://")[2].rpartition("@")[2]
    return "/".join(filter(None, (part.strip("/") for part in (address, *path))))


def _text_of(path: str) -> str:
    return os.fsdecode(attempt(mounts.read_file, path) or b"")


_PROGRAMS = {"mount-s3": _bucket, "s3fs": _bucket, "fuse_dfs": _cluster, "blobfuse2": _container}

"""Real paths as text. These stand in for os.path, which a job may have mocked."""

from __future__ import annotations


def join(folder: str, *names: str) -> str:
    for name in names:
        folder = name if name[:1] == "/" else folder + name if folder[-1:] in ("", "/") else f"{folder}/{name}"
    return folder


def split(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    return folder.rstrip("/") or slash, name


def dirname(path: str) -> str:
    return split(path)[0]


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder if folder == "/" else folder + "/")


def folders_up(folder: str, top: str) -> list[str]:
    """`folder`, and those above it as far as `top`."""
    folders = [folder] if is_within(folder, top) else []
    while folders and folders[-1] != top:
        folders.append(dirname(folders[-1]))
    return folders

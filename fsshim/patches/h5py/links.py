"""External links. HDF5 would look for their files beside the copy, and open them with no lock or staging of ours."""

from __future__ import annotations

import functools
import os
from typing import Any

import h5py
from h5py import h5l
from h5py._hl.base import phil

from ...base.patcher import Patcher
from ...base.pathnames import basename
from . import handles

# The methods of Group whose first argument is a path in the file. The others come down to these.
_METHODS = "__getitem__ __contains__ __setitem__ __delitem__ get create_group create_dataset create_virtual_dataset"
_MOST_LINKS = 16  # HDF5's own limit


def hook(patcher: Patcher) -> None:
    for method in _METHODS.split():
        if method in vars(h5py.Group):
            patcher.wrap(h5py.Group, method, functools.partial(_call, method, vars(h5py.Group)[method]))
    patcher.wrap(h5py.Group, "copy", _copy)


def _call(method: str, original: Any, wrapped: Any, group: Any, args: Any, kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("name")
    handle = handles.of_object(group)
    if not handle or not isinstance(name, (str, bytes)):
        return wrapped(*args, **kwargs)
    if isinstance(kwargs.get("efile_prefix"), str):  # or raw data would be written beside the copy
        kwargs = {**kwargs, "efile_prefix": kwargs["efile_prefix"].replace("${ORIGIN}", handle.folder)}
    to_the_object = method == "__getitem__" or (kwargs.get("getclass") and not kwargs.get("getlink"))
    with phil:
        beyond, path = _resolve(group, group._e(name), to_the_object)
        if beyond is group:
            return wrapped(*args, **kwargs)
        others = {key: value for key, value in kwargs.items() if key != "name"}
        return original(beyond, group._d(path), *args[1:], **others)


def _copy(wrapped: Any, group: Any, args: Any, kwargs: Any) -> None:
    """HDF5 leaves a link that it cannot follow as it is, so the expanding is done here."""
    given = {**dict(zip(("source", "dest", "name", "shallow", "expand_soft", "expand_external"), args)), **kwargs}
    source, dest = given.get("source"), given.get("dest")
    if len(args) > 6 or not handles.of_object(source if isinstance(source, h5py.HLObject) else group):
        return wrapped(*args, **kwargs)
    with phil:
        item = source if isinstance(source, h5py.HLObject) else group[source]
        if isinstance(dest, h5py.Group) and given.get("name") is None:
            given["name"] = basename(item.name)
        if item.id.fileno != group.id.fileno:
            given["source"] = item
        wrapped(**{**given, "expand_external": False})
        if not given.get("expand_external") or given.get("shallow") or not isinstance(item, h5py.Group):
            return
        made = dest[given["name"]] if isinstance(dest, h5py.Group) else group[dest]
        paths: list[bytes] = []
        made.id.links.visit(paths.append)
        for path in paths:
            linked = item.get(path) if made.id.links.get_info(path).type == h5l.TYPE_EXTERNAL else None
            if linked is not None:
                del made[path]
                made.copy(**{**given, "source": linked, "dest": path, "name": None})


def _resolve(group: Any, path: bytes, to_the_object: bool) -> tuple[Any, bytes]:
    """Where `path` leads, as a file and a path in it that crosses no external link."""
    for _ in range(_MOST_LINKS + 1):
        found = _first_link(group.id.links, path, to_the_object)
        if not found:
            return group, path
        link, rest = found
        value = group.id.links.get_val(link)
        if isinstance(value, tuple):
            handle = handles.of_object(group)
            name = handle and handle.search(os.fsdecode(value[0]), os.environ.get("HDF5_EXT_PREFIX", ""))
            if not handle or not name:  # HDF5 goes on from here, or says that it cannot
                return group, path
            group = h5py.File(name, "r+" if group.file.mode == "r+" else "r", **handle.options)
            path = value[1] + rest
        else:
            path = (value if value.startswith(b"/") else b"".join(link.rpartition(b"/")[:2]) + value) + rest
    if isinstance(value, tuple):
        raise KeyError("Unable to open object (too many links)")
    return group, path


def _first_link(links: Any, path: bytes, to_the_object: bool) -> tuple[bytes, bytes] | None:
    """Split `path` after its first soft or external link."""
    parts = path.rstrip(b"/").split(b"/")
    for count in range(1, len(parts) + bool(to_the_object)):
        if parts[count - 1] not in (b"", b"."):
            link = b"/".join(parts[:count])
            try:
                if links.get_info(link).type in (h5l.TYPE_SOFT, h5l.TYPE_EXTERNAL):
                    return link, path[len(link) :]
            except (KeyError, ValueError, RuntimeError):  # there is no such name, as the call itself will find
                break
    return None

"""cv2.VideoWriter. It goes back for a container's header, and says nothing when that write is refused."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ..base import late
from ..base.patcher import Patcher
from ..filesystem.mounts import locate

if TYPE_CHECKING:
    from ..sessions import media
else:
    media = late.Module("fsshim.sessions.media")

# Other names are streams, pipelines or series of images, which are written from start to end.
_CONTAINERS = tuple(".mp4 .m4v .mov .qt .3gp .3g2 .mj2 .f4v .avi .mkv .webm .wmv .asf .flv .ivf .mxf".split())


def apply(cv2: Any, patcher: Patcher) -> None:
    native = vars(cv2).get("VideoWriter")
    if native:  # a build may leave video out
        names = [name for name in vars(native) if name[0] != "_" and name not in vars(_Writer)]
        members = {name: _forwarded(native, name) for name in names}
        members.update(_native_class=native, __doc__=native.__doc__, __module__=native.__module__)
        patcher.set(cv2, "VideoWriter", type("VideoWriter", (_Writer,), members))


class _Writer:
    """It holds the native writer, because an instance of a subclass of that crashes when it is freed."""

    _native_class: Any
    _recording: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._native = self._native_class()
        if args or kwargs:
            _Writer.open(self, *args, **kwargs)

    def open(self, *args: Any, **kwargs: Any) -> Any:
        _Writer.release(self)
        name = args[0] if args else kwargs.get("filename")
        is_container = isinstance(name, (str, os.PathLike)) and os.fsdecode(name).lower().endswith(_CONTAINERS)
        target = locate(name) if is_container else None
        recording = target and late.load(media) and media.begin(target, os.O_CREAT | os.O_TRUNC, self, _Writer.release)
        if not recording:
            return self._native.open(*args, **kwargs)
        try:
            kwargs.pop("filename", None)
            self._recording = self._native.open(recording.local, *args[1:], **kwargs) and recording
            return bool(self._recording)
        finally:
            if not self._recording:
                recording.discard()

    def write(self, *args: Any, **kwargs: Any) -> Any:
        recording = self._recording
        if not recording:
            return self._native.write(*args, **kwargs)
        with recording.mutex:
            return self._native.write(*args, **kwargs)

    def release(self) -> None:
        if not self._recording:
            return self._native.release()
        with self._recording.completing():
            self._native.release()
        self._recording = None

    def __del__(self) -> None:
        if self._recording:
            _Writer.release(self)


def _forwarded(native: Any, name: str) -> Any:
    if isinstance(vars(native)[name], staticmethod):
        return vars(native)[name]
    return lambda self, *args, **kwargs: getattr(self._native, name)(*args, **kwargs)

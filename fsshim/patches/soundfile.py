"""soundfile, and through it librosa and torchaudio. libsndfile syncs, and then goes back for the header."""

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

_FLAGS = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL}


def apply(soundfile: Any, patcher: Patcher) -> None:
    for name, wrapper in ("_open", _open), ("_cdata_io", _transfer), ("close", _close):
        patcher.wrap(soundfile.SoundFile, name, wrapper)


def _open(wrapped: Any, sound: Any, args: Any, kwargs: Any) -> Any:
    mode = sound.mode
    # File objects and descriptors have come from `open`, which has seen to them.
    target = locate(args[0]) if set(mode) & set("wx+") and isinstance(args[0], (str, bytes)) else None
    if not target or not late.load(media):
        return wrapped(*args, **kwargs)
    recording = media.begin(target, _FLAGS[mode.strip("b+")], sound, type(sound).close, "write-after-fsync")
    if not recording:
        return wrapped(*args, **kwargs)
    try:
        sound._mode = mode.replace("x", "w")  # the copy exists by now
        opened = wrapped(recording.local, *args[1:], **kwargs)
        sound._fsshim_recording = recording
        return opened
    except BaseException:
        recording.discard()
        raise
    finally:
        sound._mode = mode


def _transfer(wrapped: Any, sound: Any, args: Any, kwargs: Any) -> Any:
    recording = vars(sound).get("_fsshim_recording")
    if not recording:
        return wrapped(*args, **kwargs)
    with recording.mutex:
        return wrapped(*args, **kwargs)


def _close(wrapped: Any, sound: Any, args: Any, kwargs: Any) -> None:
    recording = vars(sound).get("_fsshim_recording")
    if not recording:
        return wrapped(*args, **kwargs)
    with recording.completing():
        wrapped(*args, **kwargs)
    sound._fsshim_recording = None

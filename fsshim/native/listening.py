"""The threads that take trapped calls. Most calls are about local disks, and go back to the kernel from here."""

from __future__ import annotations

import errno
import fcntl
import os
import select
import threading
import weakref
from typing import Any, Callable

from .. import report, runtime
from ..errors import attempt
from ..filesystem import mounts, supervision
from . import seccomp
from .caller import ERESTARTSYS, Buffer, Call, LeftToKernel, as_int
from .seccomp import AT_FDCWD

# It takes a while to import, and a job that stays on local disks never needs it.
SERVING = "fsshim.native.serving"
_SET_FLAGS, _WAKE_ON_THIS_CORE = 0x40082104, 1
_SPARE_THREADS = 3
_REPEAT_SECONDS = 1.0
_NAMES = {number: name for name, number in seccomp.NUMBER.items()}
# Whether a folder's descriptor comes before the path; and which argument holds the flags, or the descriptor.
_LOOKING = {"open": False, "stat": False, "lstat": False, "openat": True, "newfstatat": True, "statx": True}
_OPEN_FLAGS = {"open": 1, "openat": 2}
_ON_DESCRIPTORS = {"getdents64": 0, "fcntl": 0, "flock": 0, "mmap": 4}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Listener:
    """One thread is always free, so a call that has to wait holds up no other."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._free: list[None] = []
        self._loading = threading.Lock()
        self._said: set[str] = set()
        self._repeats = Repeats() if seccomp.signals_interrupt_serving() else None
        attempt(fcntl.ioctl, descriptor, _SET_FLAGS, _WAKE_ON_THIS_CORE)  # Linux 6.6; much the quicker

    def add_thread(self) -> None:
        self._free.append(None)
        try:
            threading.Thread(target=self._listen, daemon=True).start()
        except RuntimeError:  # there may be no more, so calls will queue
            self._free.pop()

    def _listen(self) -> None:
        buffer, free = Buffer(), self._free
        while True:
            try:
                call = Call(self._descriptor, buffer)
            except (FileNotFoundError, InterruptedError):  # the caller was interrupted, or all have gone
                if self._is_deserted():
                    return
                continue
            free.pop()
            if not free:
                self.add_thread()
            if self._repeats:
                self._repeats.answer(call, self._serve)
            elif not call.answer(self._serve(call)):
                call.drop_undelivered()
            if len(free) >= _SPARE_THREADS:
                return
            free.append(None)

    def _serve(self, call: Call) -> int | None:
        try:
            name, arguments = _NAMES[call.number], call.arguments
            # These come by the thousand, so the usual case is settled first.
            if name in _LOOKING and not (name in _OPEN_FLAGS and arguments[_OPEN_FLAGS[name]] & _WRITING):
                place = mounts.glance(call.absolute(*arguments[:2] if _LOOKING[name] else (AT_FDCWD, arguments[0])))
                if not place or self._serving().is_undisturbed(place):
                    return None
            elif name in _ON_DESCRIPTORS:
                if not _may_matter(call.name_of(arguments[_ON_DESCRIPTORS[name]])):
                    return None
            elif name == "fsync" and as_int(arguments[0]) == supervision.GREETING:
                return 0
            elif name == "execve" and not runtime.loaded(SERVING):
                return None
            return self._serving().serve(name, call)
        except LeftToKernel:
            return None
        except Exception as error:
            number = getattr(error, "errno", None)
            # The caller gets only the number, so what fsshim has to add is printed.
            if (not number or "fsshim: " in str(error)) and str(error) not in self._said:
                self._said.add(str(error))
                report.alarm(f"{_NAMES[call.number]}: {error if number else repr(error)}")
            return -(number or errno.EIO)

    def _serving(self) -> Any:
        return runtime.loaded(SERVING) or self._load()

    def _load(self) -> Any:
        with self._loading:
            return runtime.load(SERVING)

    def _is_deserted(self) -> bool:
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLHUP)
        return any(events & select.POLLHUP for _, events in waiting.poll(0))


def _may_matter(path: str) -> bool:
    """Whether an open file may be on a mount, or a copy."""
    return "/fsshim-" in path or not mounts.mount_of(path).local or bool(mounts.assumptions(path))


class Repeats:
    """Before Linux 5.19 a signal restarts a call that is being served. A rename must not be made twice for that."""

    def __init__(self) -> None:
        self._turns: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._mutex = threading.Lock()
        self._unheard: dict[int, tuple[Call, int | None]] = {}

    def answer(self, call: Call, serve: Callable[[Call], int | None]) -> None:
        with self._mutex:
            turn = self._turns.setdefault(call.thread, threading.Lock())
        while not turn.acquire(timeout=0.05):
            if not call.is_waiting():
                return
        try:
            earlier, result = self._unheard.get(call.thread, (None, None))
            if earlier and _is_same(call, earlier):
                del self._unheard[call.thread]
                call.texts, call.undelivered, earlier.undelivered = earlier.texts, earlier.undelivered, []
                result = serve(call) if call.undelivered else result
            else:
                result = serve(call)
            if not call.answer(result) and (call.undelivered or result not in (-errno.EINTR, -ERESTARTSYS)):
                self._unheard[call.thread] = call, result
                threading.Timer(_REPEAT_SECONDS, self._forget, (call, turn)).start()
        finally:
            turn.release()

    def _forget(self, call: Call, turn: threading.Lock) -> None:
        with turn:
            if self._unheard.get(call.thread, [None])[0] is call:
                del self._unheard[call.thread]
            call.drop_undelivered()


def _is_same(call: Call, earlier: Call) -> bool:
    try:
        has_same_texts = all(call.text(address) == text for address, text in earlier.texts.items())
    except LeftToKernel:
        return False
    return has_same_texts and (call.number, call.arguments[:3]) == (earlier.number, earlier.arguments[:3])

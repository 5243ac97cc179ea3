"""The threads that take trapped calls. Most calls are about local disks, and go back to the kernel from here."""

from __future__ import annotations

import _thread
import contextlib
import errno
import os
import select
import threading
import weakref
from typing import Any, Callable

from ..base import report, runtime, settings, system
from ..base.pathnames import basename, dirname
from ..filesystem import mounts, supervision
from . import seccomp
from .caller import ERESTARTSYS, Buffer, Call, LeftToKernel, Waking, as_int, next_call
from .seccomp import AT_FDCWD

# It takes a while to import, and a job that stays on local disks never needs it.
SERVING = "fsshim.native.serving"
_STUCK_SECONDS = 0.01
_DEADLOCKED_LOOKS = 100
_REPEAT_SECONDS = 1.0
_NAMES = {number: name for name, number in seccomp.NUMBER.items()}
# Whether a folder's descriptor comes before the path; and which argument holds the flags, or the descriptor.
_LOOKING = {"open": False, "stat": False, "lstat": False, "openat": True, "newfstatat": True, "statx": True}
_OPEN_FLAGS = {"open": 1, "openat": 2}
_PATHS = {seccomp.NUMBER[name]: int(has_folder) for name, has_folder in _LOOKING.items() if name in seccomp.NUMBER}
_ON_DESCRIPTORS = {"getdents64": 0, "fcntl": 0, "flock": 0, "fgetxattr": 0, "flistxattr": 0, "mmap": 4}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Listener:
    """One thread at a time waits for calls, since the kernel would wake them all for each.

    It starts another before it serves a call, so that one which has to wait holds up no other.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._post = threading.Lock()  # held by the thread that is waiting for a call, or is about to
        self._taken = 0
        # Folders on local disks, as the job spells them, but none in which a file may be mounted.
        self._local_until: dict[bytes, float] = {}
        self._in_hand = threading.local()
        self._loading = threading.Lock()
        self._serving: Any = None
        self._said: set[str] = set()
        self._repeats = Repeats() if seccomp.signals_interrupt_serving() else None
        self._waking = Waking(descriptor)

    def start(self) -> None:
        supervision.while_waiting = self._give_up_if_deadlocked
        self._relieve()
        threading.Thread(target=self._watch, daemon=True).start()
        if not all(mount.complete for mount in mounts.table().values()):
            with contextlib.suppress(LeftToKernel):
                self._load()  # while the command starts, and not at its first call on a mount

    def _relieve(self) -> None:
        if self._post.acquire(blocking=False):
            try:
                _thread.start_new_thread(self._listen, ())
            except RuntimeError:  # there may be no more threads for now
                self._post.release()

    def _watch(self) -> None:
        """Even a locate_by_folder at a path can hang, with its mount."""
        while not self._poll(select.POLLIN, None) & select.POLLHUP:
            taken = self._taken
            system.sleep(_STUCK_SECONDS)
            if self._taken == taken:
                self._relieve()

    def _listen(self) -> None:
        buffer, post = Buffer(), self._post
        while True:
            try:
                call = next_call(self._descriptor, buffer, self._waking, _PATHS, self._local_until)
            except (FileNotFoundError, InterruptedError):  # the caller was interrupted, or all have gone
                if self._poll(select.POLLHUP, 0) & select.POLLHUP:
                    return
                continue
            self._taken += 1
            self._in_hand.call, self._in_hand.looks = call, 0
            post.release()
            try:
                is_ordinary = self._is_ordinary(call)
            except LeftToKernel:
                is_ordinary = True
            except Exception:  # serving it will tell
                is_ordinary = False
            if is_ordinary and not (self._repeats and self._repeats.involves(call)):
                call.answer(None)
            else:
                self._relieve()
                if self._repeats:
                    self._repeats.answer(call, self._serve)
                elif not call.answer(self._serve(call)):
                    call.drop_undelivered()
            if not post.acquire(False):
                return

    def _is_ordinary(self, call: Call) -> bool:
        """A quick test for the calls that come by the thousand."""
        name, arguments = _NAMES[call.number], call.arguments
        if name in _LOOKING:
            folder, address = arguments[:2] if _LOOKING[name] else (AT_FDCWD, arguments[0])
            if name in _OPEN_FLAGS and arguments[_OPEN_FLAGS[name]] & _WRITING:
                return not mounts.locate(call.path(folder, address))
            path = call.absolute(folder, address)
            place = mounts.locate_by_folder(path)
            if not place and path == call.texts[address]:
                self._remember_if_local(path[: path.rfind("/") + 1])
            return not place or bool((self._serving or self._load()).is_undisturbed(place))
        if name in _ON_DESCRIPTORS:
            return not _may_matter(call.name_of(arguments[_ON_DESCRIPTORS[name]]))
        return name == "execve" and not self._serving

    def _remember_if_local(self, folder: str) -> None:
        until, real = mounts.folders.get(folder) or (0.0, None)
        if until and not real and not settings.current().assume:
            if len(self._local_until) > 10_000:
                self._local_until.clear()
            bound = [mount.point for mount in mounts.table().values() if not mount.local and mount.root != "/"]
            if basename(folder[:-1]) not in {basename(dirname(point)) for point in bound}:
                self._local_until[os.fsencode(folder)] = until

    def _give_up_if_deadlocked(self, waited: float) -> None:
        """Native code may make a call with Python's GIL in hand, while a thread that needs that has fsshim's lock."""
        call = getattr(self._in_hand, "call", None)
        verdict = call.holds_up_own_work() if call and waited > 1 else False
        if verdict is not None:
            self._in_hand.looks = self._in_hand.looks + 1 if verdict else 0
            if self._in_hand.looks > _DEADLOCKED_LOOKS:
                raise report.error(errno.EDEADLK, "the call holds up another thread, which is working on the same file")

    def _serve(self, call: Call) -> int | None:
        name = _NAMES[call.number]
        try:
            if name == "fsync" and as_int(call.arguments[0]) == supervision.GREETING:
                return 0 if call.is_like_us() else None
            result: int | None = (self._serving or self._load()).serve(name, call)
            return result
        except LeftToKernel:
            return None
        except Exception as error:
            number = getattr(error, "errno", None)
            # The caller gets only the number, so what fsshim has to add is printed.
            explanation = str(getattr(error, "strerror", "")).partition(" (fsshim: ")[2][:-1]
            if explanation or not number:
                self._say(f"{name} failed: {explanation or repr(error)}")
            return -(number or errno.EIO)

    def _load(self) -> Any:
        with self._loading:
            try:
                self._serving = runtime.load(SERVING)
            except Exception as error:
                self._say(f"could not be loaded, so calls stay native: {error!r}")
                raise LeftToKernel from None
            return self._serving

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            report.warn(text)

    def _poll(self, events: int, milliseconds: int | None) -> int:
        waiting = select.poll()
        waiting.register(self._descriptor, events)
        return sum(found for _, found in waiting.poll(milliseconds))


def _may_matter(path: str) -> bool:
    """Whether an open file may be on a mount, or a copy."""
    return "/fsshim-" in path or not mounts.mount_of(path).local or bool(mounts.assumptions(path))


class Repeats:
    """Before Linux 5.19 a signal restarts a call that is being served. A rename must not be made twice for that."""

    def __init__(self) -> None:
        self._turns: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._mutex = threading.Lock()
        self._unheard: dict[int, tuple[Call, int | None]] = {}

    def involves(self, call: Call) -> bool:
        return call.thread in self._turns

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

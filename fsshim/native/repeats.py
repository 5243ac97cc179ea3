"""Before Linux 5.19 a signal restarts a call that is being served. A rename must not be made twice for that."""

from __future__ import annotations

import errno
import threading
import weakref
from typing import Callable

from .caller import ERESTARTSYS, Call, LeftToKernel

_REPEAT_SECONDS = 1.0


class Repeats:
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

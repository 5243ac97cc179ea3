"""A caller's descriptor, as the cure for descriptors that go stale needs it."""

from __future__ import annotations

import os

from ...base import system
from ...calls.locking import stale
from ..caller import Call


class CallersDescriptor(stale.Descriptor):
    def __init__(self, call: Call, number: int) -> None:
        super().__init__(number)
        self._call = call

    def flags(self) -> int:
        return self._call.flags_of(self.number)

    def status(self) -> os.stat_result:
        return system.stat(self._call.link_to(self.number))

    def upload(self) -> None:
        """gcsfuse uploads at the close of any descriptor of the file."""
        system.close(system.open(self._call.link_to(self.number), self.flags() & os.O_ACCMODE))

    def continue_on(self, newer: int) -> None:
        self._call.continue_on(self.number, newer)

"""`import fsshim.auto` switches fsshim on."""

from . import _start

_start("fsshim.auto")

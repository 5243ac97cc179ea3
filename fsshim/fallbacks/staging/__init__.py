"""Working on a copy in scratch, and publishing it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import attaching as attaching
    from . import handles as handles
    from . import opening as opening

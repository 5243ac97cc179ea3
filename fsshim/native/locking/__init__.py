"""flock and fcntl locks.

Among supervised processes the kernel's rules apply, byte for byte. Towards everybody else, a file with
any lock on it is locked whole, by the same lock that the patches take: exclusively if any of its bytes are.
"""

from .calls import flock, lock_range
from .held import step_aside, sweep

__all__ = ["flock", "lock_range", "step_aside", "sweep"]

"""Locks for mounts whose own fail, or reach only one host."""

from .choice import FCNTL, FLOCK, PUBLISH, Plan, Refused, plan, reader_plan
from .leases import is_lost_on_this_host
from .lock import Lock, confirm, renew_all
from .mode import LockMode
from .publishing import holding

__all__ = ["FCNTL", "FLOCK", "PUBLISH", "Lock", "LockMode", "Plan", "Refused"]
__all__ += ["confirm", "holding", "is_lost_on_this_host", "plan", "reader_plan", "renew_all"]

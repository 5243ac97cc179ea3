"""Locks for mounts whose own fail, or reach only one host."""

from .choice import FCNTL, FLOCK, PUBLISH, Plan, Refused, plan, reader_plan
from .lock import Lock, confirm, holding, is_lost_on_this_host, renew_all

__all__ = ["FCNTL", "FLOCK", "PUBLISH", "Lock", "Plan", "Refused"]
__all__ += ["confirm", "holding", "is_lost_on_this_host", "plan", "reader_plan", "renew_all"]

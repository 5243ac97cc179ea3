"""Locks for mounts whose own fail, or reach only one host."""

from .choice import FCNTL, FLOCK, Plan, plan
from .lock import Lock, confirm, holding

__all__ = ["FCNTL", "FLOCK", "Lock", "Plan", "confirm", "holding", "plan"]

"""Mounts, what is known about each kind, and the probe."""

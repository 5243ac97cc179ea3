"""Mounts and jobs for the tests and the benchmarks. Nothing here needs pytest or imports fsshim."""


class Unavailable(Exception):
    """This machine lacks something that a test needs. Under pytest, the test is skipped."""

"""`fsshim run --native`: a supervisor that serves other processes' system calls from fsshim.calls."""

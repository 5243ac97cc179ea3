"""Generates small jobs, and looks for one that fsshim leaves worse off. `scripts/never-worse --help` says how."""

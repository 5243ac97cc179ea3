"""Replacing and moving files on a mount, the records of that work, and its recovery."""

"""A file's local copy: its states, and when it is published."""

"""The state of each descriptor that this process has open on a mount."""

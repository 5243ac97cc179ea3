"""Working on a copy in scratch, and publishing it."""

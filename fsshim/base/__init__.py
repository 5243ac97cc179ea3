"""What every layer uses: the unpatched system calls, the clock, exit and fork, messages and settings."""

"""The contenders of the disk study. Each runs in a process of its own, under a memory limit."""

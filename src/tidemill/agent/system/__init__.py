"""The machine itself: its processes, GPUs, packages and lease."""

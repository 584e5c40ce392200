"""The real controller on the virtual clock, with stand-ins for its process, threads and links."""

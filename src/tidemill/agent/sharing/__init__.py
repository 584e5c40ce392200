"""What the agent does only on a host that other people use, and that nobody can power off."""

"""Machines of one's own as a provider, reached through the system's ssh with no root."""

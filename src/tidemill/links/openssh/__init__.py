"""Reaching a machine through the system's own ssh, under the user's own config."""

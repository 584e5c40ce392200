"""Nodes and their agents, from boot to retirement."""

"""Machines that stand in for a lab's own: OpenSSH's server, and a login with no sudo."""

"""Accepting jobs, and finding their logs and outputs."""

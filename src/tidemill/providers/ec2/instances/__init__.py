"""Launching, listing and ending instances."""

"""Runs the core: it commits each step, performs its effects, and feeds back what happened."""

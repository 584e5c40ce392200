"""Pins the inputs of jobs at submit, and gives nodes access to them."""

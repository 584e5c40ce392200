"""Starts, stops and replaces the controller of a home on this machine."""

"""Calls to providers: launches, listings and power, and what may be bought."""

"""Fetches the inputs of jobs into a cache, and puts them in working copies."""

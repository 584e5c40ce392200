"""Runs Ray or Dask across the ranks of a job.

These files are copied out of the agent and run by the job's own python, 3.9 or later. So they import only
the standard library, the engine and, by relative imports, each other.
"""

"""Turns a workdir into the snapshot that a job runs in."""

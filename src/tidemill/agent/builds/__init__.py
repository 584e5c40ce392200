"""Builds and caches what a job runs in: its dependencies, its setup, and its own project's install."""

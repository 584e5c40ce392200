"""Reads a project's files at submit, and resolves them into recipes that a node can build."""

"""Small helpers that every layer may use. Standard library only, for Python 3.9."""

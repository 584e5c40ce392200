"""Calling AWS: sessions, credentials, errors and caches."""

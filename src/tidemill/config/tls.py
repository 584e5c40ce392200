"""Whom Tidemill's own HTTPS requests trust."""

from __future__ import annotations

import ssl

import certifi


def client_context() -> ssl.SSLContext:
    """The system's authorities and certifi's, since python.org's Python for macOS comes with none."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context

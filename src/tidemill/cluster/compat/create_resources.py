"""Launchers call this before their first job."""


def create_resources() -> None:
    """Does nothing: Tidemill makes the key, security group and file system that a launch needs."""

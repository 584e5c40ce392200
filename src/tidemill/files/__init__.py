"""Blobs, manifests, their transfer and safe extraction. Standard library only, for Python 3.9."""

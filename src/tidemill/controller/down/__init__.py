"""`tidemill down`: ending every machine of a home."""

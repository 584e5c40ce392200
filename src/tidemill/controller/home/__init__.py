"""The home as a folder: who owns it, and what is kept in it."""

"""A small classification problem, and a network for it."""

"""Jobs and their attempts, from admission to their end."""

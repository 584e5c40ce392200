"""The agent's socket, and the connections that controllers make to it."""

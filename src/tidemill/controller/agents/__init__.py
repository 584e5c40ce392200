"""What the controller says to agents, and what it makes of their answers."""

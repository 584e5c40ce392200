"""Which waiting job goes on which node, and which nodes are bought."""

"""The node's files: blobs, working copies, outputs and checkpoints."""

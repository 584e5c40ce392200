"""What instances depend on: networks, groups, keys, file systems and registries."""

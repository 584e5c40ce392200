"""What a project says that it needs: in its files, its command and its index settings."""

"""The controller's own host as a provider."""

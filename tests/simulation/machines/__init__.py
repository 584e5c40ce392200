"""Stand-ins for the cloud, the local host and the agent, and the tests that compare them with real ones."""

"""Running a job's ranks on this node."""

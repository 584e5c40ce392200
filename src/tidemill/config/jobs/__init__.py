"""A job's options, from flags, Python, jobs.yaml and a project's defaults."""

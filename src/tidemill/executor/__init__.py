"""`tidemill.Executor`: runs Python calls as jobs."""

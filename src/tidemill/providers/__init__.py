"""Places that have machines. `tidemill.config.providers` lists them; each is imported when it is opened."""

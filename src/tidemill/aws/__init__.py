"""What all calls to AWS share, and the client for S3 and the stores that speak its API."""

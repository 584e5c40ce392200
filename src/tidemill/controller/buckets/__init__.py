"""What the controller does in S3: who may reach which bucket, and the files that it keeps there."""

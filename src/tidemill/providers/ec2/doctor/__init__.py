"""What `tidemill doctor` asks of an AWS account. Nothing here makes, changes or rents anything."""

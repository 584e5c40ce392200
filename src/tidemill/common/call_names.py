"""What marks the job of an Executor's call. `executor/runner.py` repeats these, as it can import nothing."""

CALL_VARIABLE = "TIDEMILL_CALL"  # holds a token that the call's result repeats
RESULT_FILE = ".tidemill-result"  # among its outputs

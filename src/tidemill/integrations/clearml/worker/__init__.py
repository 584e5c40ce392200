"""One ClearML worker, on its machine. This folder is sent there alone: standard library, Python 3.9."""

# Job secrets. They are taken out of the environment, so that no task inherits them.
CA_VARIABLE = "TIDEMILL_CLEARML_CA"
CONF_VARIABLE = "TIDEMILL_CLEARML_CONF"
GIT_VARIABLE = "TIDEMILL_CLEARML_GIT"
IMAGE_VARIABLE = "TIDEMILL_CLEARML_IMAGE"
SCRIPT_VARIABLE = "TIDEMILL_CLEARML_SCRIPT"
MAX_CA_BYTES = 64 << 10

# What `idle_exit` tells the supervisor.
FREE = "free"
BUSY = "busy"
LEAVING = "leaving"

# It ends the last line that a worker logs when it has left its queue in good order.
LEFT_CODE = "(left-queue)"
AGENT_LOG = "agent.log"  # in the worker's private folder

"""The bounds that pools and jobs share, each set well above real use."""

from tidemill.config.value_types import name
from tidemill.model.resources import MIB

MAX_CPUS = 100_000
MAX_GPUS = 1024
MAX_GPU_MODELS = 64
MAX_USD = 1_000_000_000
MAX_JOB_NODES = 1000
MAX_ARRAY_RANKS = 1_000_000  # members times nodes
MAX_FILE_JOBS = 20_000
MAX_DEPENDENCIES = 10_000
MAX_SECRET_FILES = 100_000  # on record for one submit: its dotenv files times its entries
# Linux passes a program no single argument or variable of 128 KiB, and about 2 MiB in all.
MAX_ARGUMENT_BYTES = 128 * 1024 - 1
MAX_COMMAND_BYTES = MIB  # the arguments and variables together
MAX_INHERITED_BYTES = 2 * MIB
MAX_OPTIONS_CHARS = 16 * MIB  # as JSON
MAX_ARGUMENTS = 50_000
MAX_EACH_BYTES = 32 * MIB
MAX_EACH_CELLS = 5_000_000

GPU_MODEL = name("a GPU model such as A10G", r"[A-Za-z0-9][A-Za-z0-9 ._\-]*", 64).then(str.upper)

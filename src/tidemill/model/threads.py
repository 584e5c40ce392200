"""The variables by which numerical libraries are told how many threads to start."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from tidemill.model.resources import MILLI

THREADS = "TIDEMILL_THREADS"
_OPENMP = "OMP_NUM_THREADS"
THREAD_VARIABLES = (
    *(_OPENMP, "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"),
    *("LOKY_MAX_CPU_COUNT", "TF_NUM_INTRAOP_THREADS"),
)
_TORCHRUN = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
_PROCESSES = re.compile(r"--nproc[-_]per[-_]node[= ]+([1-9][0-9]{0,5})\b")


def thread_variables(
    millicpus: int, argv: Sequence[str], gpus: int, users_own: Container[str]
) -> dict[str, str]:
    """Libraries fall back on OpenMP's variable, so a user who has set that one has chosen for them all."""
    if _OPENMP in users_own:
        return {}
    count = str(max(1, millicpus // MILLI // _processes(" ".join(argv), gpus)))
    return {name: count for name in (THREADS, *THREAD_VARIABLES) if name not in users_own}


def _processes(command: str, gpus: int) -> int:
    """torchrun starts several, among which the cpus are shared."""
    if not _TORCHRUN.search(command):
        return 1
    stated = _PROCESSES.search(command)
    return int(stated[1]) if stated else max(1, gpus)
